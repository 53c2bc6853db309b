"""How much memory and time a model may take while it is measured."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from fuser.errors import FuserError

_MEMORY, _TIME = "ONNX_FUSER_MEMORY_LIMIT", "ONNX_FUSER_TIME_LIMIT"
_LEAST_BYTES, _LEAST_SECONDS = 2e9, 30
# onnxruntime may fold 2-bit codes to float32, and hold a few copies while it does.
_BYTES_PER_BYTE, _SECONDS_PER_BYTE = 64, 1e-6
# Several sets of inputs and outputs are kept at a time, and compared in float64.
_ARRAYS_SHARE = 1 / 8


class LimitError(FuserError):
    """A model needs more memory or time than it may take."""


@dataclass(frozen=True)
class Limits:
    memory: float  # bytes
    seconds: float  # for one load, or one run

    @classmethod
    def for_job(cls, size: int) -> "Limits":
        """`size` is the bytes of the weights and of the inputs that the user asks for."""
        memory = min(_LEAST_BYTES + _BYTES_PER_BYTE * size, psutil.virtual_memory().total)
        seconds = _LEAST_SECONDS + _SECONDS_PER_BYTE * size
        return cls(_setting(_MEMORY, memory / 1e9) * 1e9, _setting(_TIME, seconds))

    def check_process(self, rss: int, seconds: float) -> None:
        if rss > self.memory:
            raise self._out_of_memory("it takes more than")
        if seconds > self.seconds:
            raise LimitError(
                f"it takes longer than the time limit of {self.seconds:.4g} s; to allow more, set {_TIME} "
                "to a number of seconds"
            )

    def check_arrays(self, size: int, what: str) -> None:
        if size > _ARRAYS_SHARE * self.memory:
            raise self._out_of_memory(f"{what} take {size / 1e9:.3g} GB, more than an eighth of")

    def _out_of_memory(self, start: str) -> LimitError:
        return LimitError(
            f"{start} the memory limit of {self.memory / 1e9:.3g} GB; to allow more, set {_MEMORY} "
            "to a number of GB"
        )


class Metered:
    """An engine that gives no more outputs, over all its runs, than the limits leave room for."""

    def __init__(self, limits: Limits, engine: Callable[..., Any], *arguments: object) -> None:
        self._limits, self._engine, self._returned = limits, engine(*arguments), 0

    def run(self, *arguments: object) -> Any:
        outputs = self._engine.run(*arguments)
        self._returned += sum(getattr(output, "nbytes", 0) for output in outputs.values())
        self._limits.check_arrays(self._returned, "its outputs")
        return outputs


def _setting(name: str, default: float) -> float:
    text = os.environ.get(name)
    try:
        value = float(text or default)
    except ValueError:
        value = math.nan
    if not value > 0:
        raise FuserError(f"{name} must be a number above zero, not {text!r}")
    return value
