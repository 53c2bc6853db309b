"""`fuse` and `explain`."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fuser import io
from fuser.checking import Check
from fuser.errors import CheckError, FuserError
from fuser.formats import ACCURACIES
from fuser.passes.base import Job
from fuser.pipeline import run, skipped
from fuser.progress import Progress
from fuser.reports.phrases import counted
from fuser.reports.writing import check_report_path, write_report
from fuser.results.report import Report
from fuser.storage.spool import Spool
from fuser.targets import Profile, load_profile

if TYPE_CHECKING:
    from fuser.results.verification import Verification
    from fuser.runtime.inputs.given import Inputs, InputShapes

StrPath = str | PathLike[str]


@dataclass(frozen=True)
class FuseResult:
    report: Report
    verification: "Verification | None"
    """What `check` found."""
    _build: Callable[[], Any] = field(repr=False, compare=False)

    @cached_property
    def model(self) -> Any:
        """Of the kind passed in (a ModelProto for a path), with external data where the output has it."""
        return self._build()


def fuse(
    model_or_path: io.Loadable,
    output: StrPath | None = None,
    *,
    target: StrPath = "onnxruntime",
    accuracy: str | None = None,
    freeze_initializers: bool = False,
    skip: str | Iterable[str] = (),
    runtime_version: str | None = None,
    shared_cache: bool = False,
    cache_type: str | None = None,
    last_logits: bool = False,
    quantize: str | None = None,
    strict: bool = False,
    check: bool = False,
    input_shapes: "InputShapes | None" = None,
    inputs: "Inputs | None" = None,
    rtol: float | None = None,
    atol: float | None = None,
    save_as_external_data: bool = False,
    report: StrPath | None = None,
    progress: Progress | None = None,
) -> FuseResult:
    """Fuse every low-bit weight that can be proved unchanged, and write the model if `output` is given.

    A model passed in is not changed. Raises CheckError, and writes nothing, if `strict` finds a weight
    left or `check` finds other results than the original's; FuserError for bad usage or bad input.
    """
    profile, passes_to_skip = _profile(target, accuracy, runtime_version), skipped(skip)
    _check_cache(shared_cache, cache_type, passes_to_skip)
    if quantize not in (None, "int8", "int4"):
        raise FuserError(f"--quantize must be int8 or int4, and not {quantize!r}")
    limits: dict[str, Any] = {"input_shapes": input_shapes, "inputs": inputs, "rtol": rtol, "atol": atol}
    if not check and (unused := [name for name, value in limits.items() if value is not None]):
        raise FuserError(f"--{unused[0].replace('_', '-')} has no effect without --check")
    path = None if output is None else Path(output)
    if path is not None:
        io.check_output(path)
    if report is not None:
        _check_report(Path(report), model_or_path, path)

    source = io.load(model_or_path)
    job = Job(profile, Spool(path), source.path, accuracy, freeze_initializers, passes_to_skip, progress)
    job = replace(
        job, shared_cache=shared_cache, cache_type=cache_type, last_logits=last_logits, quantize=quantize
    )
    job.findings.notes += source.notes
    found = run(source.model, job)
    if strict and (left := found.count("left")):
        raise CheckError(
            f"--strict: {counted(left, 'low-bit weight')} left unfused, so nothing was written", found
        )

    checker = Check(model_or_path, job, found, limits)
    save = partial(io.save, source.model, source=source, external_data=save_as_external_data)
    if path is not None:
        save(path, check=checker if check else None)
    elif check:
        with tempfile.TemporaryDirectory(prefix="onnx-fuser-") as folder:
            save(Path(folder, "fused.onnx"), check=checker)
    found = replace(checker.report, output=None if path is None else str(path))
    if report is not None:
        write_report(found, report)
    return FuseResult(found, checker.verification, partial(source.as_given, source.model, path))


def explain(
    model_or_path: io.Loadable,
    *,
    target: StrPath = "onnxruntime",
    accuracy: str | None = None,
    freeze_initializers: bool = False,
    skip: str | Iterable[str] = (),
    runtime_version: str | None = None,
    shared_cache: bool = False,
    cache_type: str | None = None,
    last_logits: bool = False,
    quantize: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Each low-bit weight: what it is, and what `fuse` with the same options would do with it."""
    return fuse(
        model_or_path,
        target=target,
        accuracy=accuracy,
        freeze_initializers=freeze_initializers,
        skip=skip,
        runtime_version=runtime_version,
        shared_cache=shared_cache,
        cache_type=cache_type,
        last_logits=last_logits,
        quantize=quantize,
        progress=progress,
    ).report


def _profile(target: StrPath, accuracy: str | None, release: str | None) -> Profile:
    profile = load_profile(target)
    if accuracy is not None and accuracy not in ACCURACIES:
        raise FuserError(f"accuracy must be exact, int16 or int8, and not {accuracy!r}")
    if accuracy is not None and accuracy not in profile.accuracies:
        offered = " and ".join(profile.accuracies)
        raise FuserError(
            f"target {profile.name} has no {accuracy} mode, only {offered}; --target fuser has it"
        )
    return profile if release is None else profile.for_release(release)


def _check_cache(shared: bool, cache_type: str | None, skip: frozenset[str]) -> None:
    if cache_type not in (None, "float16"):
        raise FuserError(f"--cache-type must be float16, and not {cache_type!r}")
    if cache_type is not None and not shared:
        raise FuserError("--cache-type has no effect without --shared-cache")
    if shared and "attention" in skip:
        raise FuserError(
            "--shared-cache cannot be applied: it needs the attention pass, which --skip leaves out"
        )


def _check_report(report: Path, *models: object) -> None:
    check_report_path(report)
    if any(
        isinstance(model, str | PathLike) and Path(model).resolve() == report.resolve() for model in models
    ):
        raise FuserError(f"{report}: the report would overwrite the model")
