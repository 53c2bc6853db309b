"""Fuses one model: load, passes, checks, save."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

from fuser import io
from fuser.checking import Check
from fuser.errors import CheckError, FuserError
from fuser.fusing.options import Options
from fuser.pipeline import run
from fuser.report.files import check_report_path, write_report
from fuser.report.phrases import counted
from fuser.results.report import Report
from fuser.results.runs import Verification


@dataclass(frozen=True)
class FuseResult:
    report: Report
    verification: Verification | None
    """What `check` found."""
    _build: Callable[[], Any] = field(repr=False, compare=False)

    @cached_property
    def model(self) -> Any:
        """Of the kind passed in (a ModelProto for a path), with external data where the output has it."""
        return self._build()


def fuse_model(
    given: io.Loadable,
    output: Path | None,
    options: Options,
    data_suffix: str = ".data",
    others: Sequence[Path] = (),
) -> FuseResult:
    """`others` are the other models of its folder."""
    if output is not None:
        io.check_output(output)
    if options.report is not None:
        _check_report(Path(options.report), given, output)
    source = io.load(given)

    job = options.job(source.path, output)
    found, done = run(source.model, job, source.notes)
    if options.strict and (left := found.count("left")):
        raise CheckError(
            f"--strict: {counted(left, 'low-bit weight')} left unfused, so nothing was written", found
        )

    checker = Check(given, job, done.quantized, found, options.limits, others)
    save = partial(
        io.save,
        source.model,
        source=source,
        external_data=options.save_as_external_data,
        data_suffix=data_suffix,
    )
    if output is not None:
        save(output, check=checker if options.check else None)
    elif options.check:
        with tempfile.TemporaryDirectory(prefix="onnx-fuser-") as folder:
            save(Path(folder, "fused.onnx"), check=checker)
    found = replace(checker.report, output=None if output is None else str(output))
    if options.report is not None:
        write_report(found, options.report)
    return FuseResult(found, checker.verification, partial(source.as_given, source.model, output))


def _check_report(report: Path, *models: object) -> None:
    check_report_path(report)
    if any(
        isinstance(model, str | PathLike) and Path(model).resolve() == report.resolve() for model in models
    ):
        raise FuserError(f"{report}: the report would overwrite the model")
