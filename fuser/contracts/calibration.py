"""The samples that quantizing is guided by."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fuser.errors import FuserError

SAMPLE_ERRORS = (FuserError, ValueError, LookupError, MemoryError)
"""From running an unknown model on samples, and computing with what it gives. Quantizing can do without."""

Sample = Mapping[str, NDArray[Any]]
"""All inputs of one call of the float model, with as little padding as it allows. A past is empty."""


@dataclass(frozen=True)
class Calibration:
    samples: Sequence[Sample]
    """For the statistics of each product's input. Any first few of them are a fair choice of all."""
    probes: Sequence[Sample]
    """Short ones, on the first few of which each matrix's effect on the outputs is measured."""
    outputs: Sequence[str]
    """Those that the loss is measured on: the logits, or else the outputs that are no states."""
    logits: bool
    """Whether they are logits."""
    progress: Callable[[int, int], None] = lambda done, total: None
    """For calibrating's own part of the bar."""
