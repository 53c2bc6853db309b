"""A form is everything about one fused node that a runtime's behaviour depends on."""

from dataclasses import dataclass

DTYPES = ("float32", "float16", "bfloat16", "float64")
PARTS = ("b", "scales", "zero_points")


@dataclass(frozen=True)
class Form:
    """A "matmul" is MatMulNBits. A "gather" is GatherBlockQuantized on uint8 rows, blocked along the row."""

    op: str
    bits: int
    block_size: int
    dtype: str
    zero_point: str
    accuracy: str = "exact"
    bias: bool = False
    partial_block: bool = False
    g_idx: bool = False
    variable: frozenset[str] = frozenset()
    """The inputs that are not constant: any of PARTS, and "g_idx"."""
    odd_blocks: bool = False
    """A row has an odd number of blocks, so that its 4-bit zero points end inside a byte."""
    row_axis: bool = True
    """False if the index may be a scalar, or the activations one bare vector."""


@dataclass(frozen=True)
class LayerForm:
    """A layer as one operator would compute it. docs/reference/profiles.md says what each trait means."""

    operator: str
    dtype: str
    traits: frozenset[str] = frozenset()
