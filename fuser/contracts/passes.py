"""The contract of a pass: it changes the model in place, and returns what it did."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import onnx_ir as ir

from fuser.contracts.backend import Backend
from fuser.contracts.calibration import Calibration
from fuser.contracts.outcomes import PassResult
from fuser.errors import OptionError, flag
from fuser.storage.spool import Spool
from fuser.targets import Profile
from matchers.weights.naming import NamedMatrices

Progress = Callable[[int, int], None]
"""Called with the steps done, and their total."""
Stage = Literal["rounding", "fusing"]


@dataclass(frozen=True, kw_only=True)
class PassOptions:
    """The keywords of `fuse` that passes read."""

    fast: bool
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
    is_temporary: bool = False
    """The result only writes samples, so it is not worth a search for its fastest grid."""
    gives_caches: frozenset[str] = frozenset()
    """The outputs that another model of the folder takes in the type of `cache_type`."""

    implied: frozenset[str] = frozenset()
    """The options that only `fast` has set. One that does not apply is left out, and is no error."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Those that have been left out, each with its reason."""
    needed: frozenset[str] = frozenset()
    """Those that `fast` has set and another option needs, so that they cannot be left out."""

    def without(self, reasons: Mapping[str, str]) -> Self:
        off: dict[str, Any] = {name: False if getattr(self, name) is True else None for name in reasons}
        return replace(self, **off, implied=self.implied - off.keys(), left_out={**self.left_out, **reasons})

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
    draw_samples: Callable[[], Calibration | None] | None = None
    """It can take minutes, so it is called only once there is a product to calibrate."""
    kept: NamedMatrices = field(default_factory=NamedMatrices)
    """What `keep_float` names."""

    @property
    def profile(self) -> Profile:
        return self.backend.profile

    def advance(self, stage: Stage, done: int, total: int) -> None:
        """Moves one bar on, of which each stage of this run has its part."""
        before = total if self.quantizes and stage == "fusing" else 0
        if self.progress is not None:
            self.progress(before + done, (1 + self.quantizes) * total)


class Pass(ABC):
    """Takes a sorted model, and leaves it sorted, with the same results and no new dead node."""

    group: str | None = None
    """The word of `--skip` that leaves the pass out."""

    def __init__(self, job: Job, earlier: PassResult) -> None:
        self.job, self.earlier = job, earlier

    @abstractmethod
    def run(self, model: ir.Model) -> PassResult:
        """`self.earlier` holds what the passes before this one did."""

    def step_back(self, option: str, reason: str) -> PassResult:
        """For an option that does not apply, while the model is unchanged. One that was given is an error."""
        if option not in self.job.implied:
            raise OptionError(f"{flag(option)} cannot be applied: {reason}")
        return PassResult(left_out={option: reason})


PassFactory = Callable[[Job, PassResult], Pass]
"""A class of passes, or a `partial` of one that takes more arguments."""
