"""What a finished model stores, and what would make it faster. The fields are the JSON form's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Storage:
    """Bytes by kind. Each stored tensor counts once, so they add up to the model's."""

    low_bit: int = 0
    """Codes, with their scales and zero points, be they fused or left."""
    float: int = 0
    """Matrices and convolution kernels that are still float."""
    in_operators: int = 0
    """Inside operators that stay as they are, such as QMoE, MatMulInteger and LSTM."""
    other: int = 0
    """Biases, gains, shapes and masks."""


@dataclass(frozen=True)
class Matrix:
    """A stored tensor with at least two axes, which is no part of a low-bit weight."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    readers: tuple[str, ...]
    """The operators that read it, past those that only transpose or convert it."""
    node: str | None
    """The name of one such node."""
    in_operator: bool = False

    @property
    def is_float(self) -> bool:
        return self.dtype in ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class Suggestion:
    """Options that were not given, and that would make this model faster."""

    options: str
    """To add to the command, as they are typed."""
    speedup: None
    """No gain is estimated: `bench` measures it."""
    workload: str
    """What gets faster."""
    caveat: str
    """What it changes besides."""
