"""Fuses one model: load, passes, checks, save."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fuser import io
from fuser.contracts.outcomes import PassResult, QuantizedMatrix
from fuser.contracts.passes import Job
from fuser.errors import CheckError, FuserError
from fuser.fusing.options import Options
from fuser.fusing.patterns import check_patterns
from fuser.fusing.progress import STEPS
from fuser.graph.editing import constant_initializers
from fuser.pipeline import OPENING, apply, run
from fuser.quantize.reference import has_readers, put_in_place
from fuser.report.files import check_report_path, write_report
from fuser.report.phrases import counted
from fuser.results.report import Report
from fuser.results.runs import Verification

if TYPE_CHECKING:
    from fuser.fusing.sampling.sampled import Sampled
    from fuser.run.verify.folders import Samples

INCONCLUSIVE = (
    "--check was inconclusive; the result is accepted because every weight is proved "
    "and the models match node by node"
)
QUANTIZED = "the reference is the original with the quantized weights in place of its float ones"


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
    samples: "Samples | None" = None,
    reference: Path | None = None,
    sampled: "Sampled | None" = None,
) -> FuseResult:
    """`--check` runs on the `samples`. `reference` keeps its original with quantized weights, if any.

    A folder gives `sampled`, as its decoders' samples come from its encoder's.
    """
    if output is not None:
        io.check_output(output)
    if options.report is not None:
        _check_report(Path(options.report), given, output)
    if sampled is None:  # A folder's patterns need only match in one of its models.
        check_patterns([given], options)
    source = io.load(given)
    with ExitStack() as stack:
        if options.quantizes and sampled is None:
            from fuser.fusing.sampling.sampled import sampled_alone  # it loads onnxruntime

            sampled = stack.enter_context(sampled_alone(given, source.path, options, output))
        return _fuse(given, source, output, options, data_suffix, samples, reference, sampled)


def _fuse(
    given: io.Loadable,
    source: io.Source,
    output: Path | None,
    options: Options,
    data_suffix: str,
    samples: "Samples | None",
    reference: Path | None,
    sampled: "Sampled | None",
) -> FuseResult:
    job = options.job(source.path, output)
    if sampled:
        job = sampled.calibrated(job)
    found, done = run(source.model, job, source.notes)
    is_quantized = any(weight.from_float == "quantized" for weight in found.weights)
    if options.strict and (left := found.count("left")):
        raise CheckError(
            f"--strict: {counted(left, 'low-bit weight')} left unfused, so nothing was written", found
        )

    verification = None

    def check(staged: Path) -> None:
        nonlocal found, verification
        if sampled and is_quantized:
            found = sampled.with_loss(found, staged)
        if options.check:
            verification = _verify(given, staged, samples, reference, job, done.quantized, options.limits)
            if found.loss and verification.outputs:
                verification = replace(verification, distances=found.loss.distances)
            found = _accepted(found, verification)

    save = partial(
        io.save,
        source.model,
        source=source,
        external_data=options.save_as_external_data,
        data_suffix=data_suffix,
    )
    if output is not None:
        save(output, check=check)
    elif options.check or is_quantized:
        with tempfile.TemporaryDirectory(prefix="onnx-fuser-") as folder:
            save(Path(folder, "fused.onnx"), check=check)
    if sampled and options.progress:
        options.progress(STEPS, STEPS)
    found = replace(found, output=None if output is None else str(output))
    if options.report is not None:
        write_report(found, options.report)
    return FuseResult(found, verification, partial(source.as_given, source.model, output))


def _check_report(report: Path, *models: object) -> None:
    check_report_path(report)
    if any(
        isinstance(model, str | PathLike) and Path(model).resolve() == report.resolve() for model in models
    ):
        raise FuserError(f"{report}: the report would overwrite the model")


def _verify(
    original: io.Loadable,
    staged: Path,
    samples: "Samples | None",
    reference: Path | None,
    job: Job,
    quantized: Sequence[QuantizedMatrix],
    limits: dict[str, Any],
) -> Verification:
    from fuser.run.verify.folders import Samples  # they load onnxruntime
    from fuser.run.verify.verification import FEWER_FLOATS, verify_on

    samples = samples or Samples()
    if not quantized:
        return verify_on(samples, original, staged, **limits)
    source = io.load(original)
    with constant_initializers(source.model):
        # The reference is changed only as far as it takes to bring out the nodes that read the matrices.
        needed = takewhile(lambda _: not has_readers(source.model, quantized), OPENING)
        apply(needed, source.model, job, PassResult())
        put_in_place(source.model, quantized)
    with tempfile.TemporaryDirectory(prefix=".onnx-fuser-", dir=staged.parent) as folder:
        reference = reference or Path(folder, "quantized.onnx")
        reference.parent.mkdir(parents=True, exist_ok=True)
        io.save(source.model, reference, source=source, external_data=source.external)
        found = verify_on(samples, reference, staged, **limits)
    if not found.outputs:
        return found
    notes = (note for note in found.notes if note != FEWER_FLOATS)  # here that is not the cause
    return replace(found, notes=(QUANTIZED, *notes))


def _accepted(report: Report, found: Verification) -> Report:
    """Raises CheckError where the result must not be written."""
    if found.passed:
        return report
    proved = all(weight.proof for weight in report.weights if weight.status in ("fused", "rewritten"))
    if not (found.inconclusive and found.matches_node_by_node and proved):
        outcome = "was inconclusive" if found.inconclusive else "failed"
        raise CheckError(f"--check {outcome}, so nothing was written: {found.summary}", report, found)
    return replace(report, notes=(*report.notes, INCONCLUSIVE))
