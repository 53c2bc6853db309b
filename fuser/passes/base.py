"""The contract of a pass, which is onnx-ir's: it changes the model in place, and says whether it did."""

from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import onnx_ir as ir

from fuser.passes.findings import Findings
from fuser.progress import Progress
from fuser.storage.spool import Spool
from fuser.targets import Profile


@dataclass(frozen=True)
class Job:
    """What one run asks for, and what its passes have found so far."""

    profile: Profile
    spool: Spool
    path: Path | None = None
    """Of the input, for messages."""
    accuracy: str | None = None
    freeze: bool = False
    skip: frozenset[str] = frozenset()
    progress: Progress | None = None
    shared_cache: bool = False
    cache_type: str | None = None
    genai: bool = False
    last_logits: bool = False
    quantize: str | None = None
    checked: bool = False
    """Whether the result will be compared with the original."""
    findings: Findings = field(default_factory=Findings)


class Pass(ir.passes.InPlacePass):
    """Takes a sorted model, and leaves it sorted, with the same results and no new dead node."""

    name: ClassVar[str]

    def __init__(self, job: Job) -> None:
        self.job = job

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        return ir.passes.PassResult(model, self.run(model))

    @abstractmethod
    def run(self, model: ir.Model) -> bool:
        """Whether the model changed."""
