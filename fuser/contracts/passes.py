"""The contract of a pass: it changes the model in place, and returns what it did."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import onnx_ir as ir

from fuser.contracts.backend import Backend
from fuser.contracts.findings import Findings
from fuser.contracts.outcomes import PassResult
from fuser.progress import Progress
from fuser.storage.spool import Spool
from fuser.targets import Profile


@dataclass(frozen=True)
class Job:
    """What one run asks for."""

    backend: Backend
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

    @property
    def profile(self) -> Profile:
        return self.backend.profile


class Pass(ABC):
    """Takes a sorted model, and leaves it sorted, with the same results and no new dead node."""

    name: ClassVar[str] = ""
    group: ClassVar[str | None] = None
    """The word of `--skip` that leaves the pass out."""

    def __init__(self, job: Job, earlier: PassResult) -> None:
        self.job, self.earlier = job, earlier

    @abstractmethod
    def run(self, model: ir.Model) -> PassResult | bool:
        """`self.earlier` holds what the passes before this one did."""
