"""The contract of a pass: it changes the model in place, and returns what it did."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from fuser.contracts.backend import Backend
from fuser.contracts.calibration import Calibration
from fuser.contracts.outcomes import PassResult
from fuser.storage.spool import Spool
from fuser.targets import Profile

Progress = Callable[[int, int], None]
"""Called with the steps done, and their total."""


@dataclass(frozen=True, kw_only=True)
class PassOptions:
    """The keywords of `fuse` that passes read."""

    accuracy: str | None
    freeze_initializers: bool
    skip: frozenset[str]
    shared_cache: bool
    cache_type: str | None
    last_logits: bool
    skip_padding: bool
    quantize: str | None
    bits: float | None
    keep_float: tuple[str, ...]
    genai: bool
    check: bool
    progress: Progress | None
    keeps_inputs: bool = False
    """A loader such as optimum's runs the model, and feeds no input that is added. No keyword sets this."""
    whisper: bool = False
    """It is the encoder or the decoder of a pair that genai runs. No keyword sets this either."""
    gives_caches: frozenset[str] = frozenset()
    """The outputs that another model of the folder takes in the type of `cache_type`."""

    @property
    def quantizes(self) -> bool:
        return self.quantize is not None or self.bits is not None


@dataclass(frozen=True, kw_only=True)
class Job(PassOptions):
    """One run of the passes over one model."""

    backend: Backend
    spool: Spool
    path: Path | None
    """Of the input, for messages."""
    calibration: Calibration | None = None

    @property
    def profile(self) -> Profile:
        return self.backend.profile


class Pass(ABC):
    """Takes a sorted model, and leaves it sorted, with the same results and no new dead node."""

    group: str | None = None
    """The word of `--skip` that leaves the pass out."""

    def __init__(self, job: Job, earlier: PassResult) -> None:
        self.job, self.earlier = job, earlier

    @abstractmethod
    def run(self, model: ir.Model) -> PassResult:
        """`self.earlier` holds what the passes before this one did."""


PassFactory = Callable[[Job, PassResult], Pass]
"""A class of passes, or a `partial` of one that takes more arguments."""
