"""A low-bit weight that knows no target."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from matchers.lazy.expr import Array, Window

Floats = NDArray[np.float32]

EPSILON = {
    ir.DataType.DOUBLE: 2.0**-52,
    ir.DataType.FLOAT: 2.0**-23,
    ir.DataType.FLOAT16: 2.0**-10,
    ir.DataType.BFLOAT16: 2.0**-7,
}
# How many of them a weight may be off by, and still count as only rounded.
EPSILONS = 4


@dataclass(frozen=True, eq=False)
class Weight:
    """`(codes - zero) * scale + offset`, one row per output column, in groups along K.

    The last group may be short. With an `order`, column j of the codes is column order[j] of the weight.
    With a `table`, the codes are 4-bit indices, and `table[codes]` stands in their place.
    """

    codes: NDArray[np.uint8]
    """[n, k], each below 2**bits."""
    bits: int
    group: int
    scale: Floats
    """[n, groups], like `zero` and `offset`."""
    zero: Floats
    offset: Floats | None = None
    order: NDArray[np.int64] | None = None
    table: Floats | None = None

    @property
    def n(self) -> int:
        return int(self.codes.shape[0])

    @property
    def k(self) -> int:
        return int(self.codes.shape[1])

    def dequantized(self, window: Window) -> Array:
        """Rows of a weight that has no offset, order or table."""
        zero, scale = (per_column(window.of(x), self.group, self.k) for x in (self.zero, self.scale))
        return np.asarray((window.of(self.codes) - zero) * scale)


@dataclass(frozen=True, eq=False)
class Match:
    """A weight, and the chain's own answer to hold it against."""

    weight: Weight
    dtype: ir.DataType
    """The type in which the consumer gets it."""
    precision: ir.DataType
    """The coarsest float type of the chain's arithmetic, whose epsilon bounds a rounding difference."""
    original: Callable[[Window], Array]
    """Rows of the [n, k] weight by the chain's own operators, in float32 and not yet rounded to `dtype`."""
    factor: Floats | None = None
    """[k]: what each column of `weight` is still to be multiplied by, in the original's order."""
    table_at: ir.Node | None = None
    """The node that gives a codebook's levels, to name in a refusal."""
    stranded: bool = False
    """Whether the target cannot run the weight as it stands, so that even a slow form is a gain."""


def group_extremes(codes: Array, group: int) -> tuple[Array, Array]:
    """The smallest and the largest of each group of each row."""
    starts = np.arange(0, codes.shape[1], group)
    return np.minimum.reduceat(codes, starts, axis=1), np.maximum.reduceat(codes, starts, axis=1)


def per_column(per_group: Array, group: int, k: int) -> Array:
    return np.repeat(per_group, min(group, k), axis=1)[:, :k]
