"""What `fuse --check` does with a result before it is written."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fuser.errors import CheckError
from fuser.passes.base import Job
from fuser.results.report import Report
from fuser.results.verification import Verification

INCONCLUSIVE = (
    "--check was inconclusive; the result is accepted because every weight is proved "
    "and the models match node by node"
)


@dataclass
class Check:
    """Called with the staged result. It raises CheckError where that must not be written."""

    original: Any
    job: Job
    report: Report
    options: dict[str, Any]
    """The keywords of `verify`."""
    verification: Verification | None = field(default=None, init=False)

    def __call__(self, staged: Path) -> None:
        from fuser.runtime.verify.verification import verify  # it loads onnxruntime

        found = self.verification = verify(self.original, staged, **self.options)
        if found.passed:
            return
        if not (found.inconclusive and found.matches_node_by_node and self._all_proved()):
            outcome = "was inconclusive" if found.inconclusive else "failed"
            raise CheckError(
                f"--check {outcome}, so nothing was written: {found.summary}", self.report, found
            )
        self.report = replace(self.report, notes=(*self.report.notes, INCONCLUSIVE))

    def _all_proved(self) -> bool:
        return all(weight.proof for weight in self.report.weights if weight.status in ("fused", "rewritten"))
