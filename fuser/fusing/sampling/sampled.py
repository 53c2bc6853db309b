"""One model's part in it: its samples before the passes, and its loss after them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from fuser import io
from fuser.contracts.calibration import SAMPLE_ERRORS, Calibration
from fuser.contracts.passes import Job
from fuser.errors import blaming
from fuser.fusing.options import Options
from fuser.fusing.progress import part
from fuser.fusing.sampling.loss import loss_of
from fuser.fusing.sampling.models import Models
from fuser.fusing.sampling.runner import Runner
from fuser.fusing.sampling.sampler import Drawn, Sampler
from fuser.io.write import atomic
from fuser.results.report import Caution, Report
from fuser.run.measured import MeasuredModel

# Where on the bar the writing of samples ends, calibrating does, and the passes do.
_DRAWN, _CALIBRATED, _FUSED = 0.2, 0.85, 0.9


class Sampled:
    def __init__(self, sampler: Sampler, name: str) -> None:
        self._sampler, self._name, self._drawn = sampler, name, Drawn()

    def calibrated(self, job: Job) -> Job:
        bar = part(job.progress, 0, 1)

        def draw() -> Calibration | None:
            self._drawn = self._sampler.draw(self._name, part(bar, 0, _DRAWN))
            found = self._drawn.calibration
            return found and replace(found, progress=part(bar, _DRAWN, _CALIBRATED))

        def progress(done: int, total: int) -> None:
            part(bar, _CALIBRATED if self._drawn.calibration else 0, _FUSED)(done, total)

        return replace(job, draw_samples=draw if self._sampler.calibrates else None, progress=progress)

    def with_loss(self, report: Report, result: Path) -> Report:
        """And with where its samples came from."""
        sampler, drawn, notes = self._sampler, self._drawn, (*report.notes, *self._drawn.notes)
        if any(x.loss_share is not None for x in report.weights) and drawn.source != "made-up":
            report = replace(report, calibration=drawn.source)
        self._drawn = Drawn()  # a folder's later models need the memory
        try:
            original = sampler.models[self._name]
            runner = Runner(MeasuredModel(result, "", result), original.embedding)
            loss = loss_of(original, runner, sampler.held_out(self._name, drawn, runner))
        except SAMPLE_ERRORS as error:
            flag = "--quantize" if report.quantize else "--bits"
            return replace(report, notes=(*notes, f"{flag}: the loss could not be measured here: {error}"))
        if all(math.isfinite(x.kl or x.cosine or 0) for x in loss.distances):
            return replace(report, loss=loss, notes=notes)
        caution = Caution("the result gives NaN or Inf on samples on which the float model does not")
        return replace(report, notes=(*notes, caution))


@contextmanager
def sampled_together(
    models: Mapping[str, tuple[io.Loadable, Options]], root: Path | None, near: Path | None
) -> Iterator[dict[str, Sampled]]:
    """Temporary copies lie in the folder `near`, as the usual one is often memory."""
    with blaming(near or "the temporary folder", "write in it"):
        scratch = TemporaryDirectory(prefix=".onnx-fuser-", dir=near)
    with scratch:
        sampler = Sampler(Models(models, root, Path(scratch.name)))
        yield {name: Sampled(sampler, name) for name in models}


@contextmanager
def sampled_alone(
    given: io.Loadable, path: Path | None, options: Options, output: Path | None
) -> Iterator[Sampled]:
    name = path.name if path else ""
    with ExitStack() as stack:
        # What a killed run leaves in a stage is removed by the next one.
        with blaming(output or "", "write it"):
            near = output and stack.enter_context(atomic.staging(output))
        models = {name: (given, options)}
        yield stack.enter_context(sampled_together(models, path and path.parent, near))[name]
