"""What `fuse --check` does with a result before it is written."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from fuser import io
from fuser.contracts.outcomes import PassResult, QuantizedMatrix
from fuser.contracts.passes import Job
from fuser.errors import CheckError
from fuser.graph.editing import constant_initializers
from fuser.pipeline import OPENING, apply
from fuser.quantize.reference import has_readers, put_in_place
from fuser.results.report import Report
from fuser.results.runs import Verification

INCONCLUSIVE = (
    "--check was inconclusive; the result is accepted because every weight is proved "
    "and the models match node by node"
)
QUANTIZED = "the reference is the original with the quantized weights in place of its float ones"


@dataclass
class Check:
    """Called with the staged result. It raises CheckError where that must not be written."""

    original: Any
    job: Job
    quantized: Sequence[QuantizedMatrix]
    report: Report
    options: dict[str, Any]
    """The keywords of `verify`."""
    others: Sequence[Path] = ()
    """The other models of its folder. One of them may be its encoder."""
    verification: Verification | None = field(default=None, init=False)

    def __call__(self, staged: Path) -> None:
        found = self.verification = self._verify(staged)
        if found.passed:
            return
        if not (found.inconclusive and found.matches_node_by_node and self._all_proved()):
            outcome = "was inconclusive" if found.inconclusive else "failed"
            raise CheckError(
                f"--check {outcome}, so nothing was written: {found.summary}", self.report, found
            )
        self.report = replace(self.report, notes=(*self.report.notes, INCONCLUSIVE))

    def _verify(self, staged: Path) -> Verification:
        from fuser.run.verify.distances import FEWER_FLOATS
        from fuser.run.verify.verification import measure, verify_among  # it loads onnxruntime

        if not self.quantized:
            return verify_among(self.others, self.original, staged, **self.options)
        source = io.load(self.original)
        with constant_initializers(source.model):
            # The reference is changed only as far as it takes to bring out the nodes that read the matrices.
            needed = takewhile(lambda _: not has_readers(source.model, self.quantized), OPENING)
            apply(needed, source.model, self.job, PassResult())
            put_in_place(source.model, self.quantized)
        with tempfile.TemporaryDirectory(prefix=".onnx-fuser-", dir=staged.parent) as folder:
            reference = Path(folder, "quantized.onnx")
            io.save(source.model, reference, source=source, external_data=source.external)
            found = verify_among(self.others, reference, staged, **self.options)
        if not found.outputs:
            return found
        distances = measure(
            self.others, self.original, staged, self.options["input_shapes"], self.options["inputs"]
        )
        notes = (note for note in found.notes if note != FEWER_FLOATS)  # here that is not the cause
        return replace(found, notes=(QUANTIZED, *notes), distances=distances)

    def _all_proved(self) -> bool:
        return all(weight.proof for weight in self.report.weights if weight.status in ("fused", "rewritten"))
