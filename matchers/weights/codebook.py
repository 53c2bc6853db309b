"""Codebooks: values of any spacing that take at most 16 levels, as NF4's and float4's do."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Expr, Lookup, walk
from matchers.weights.affine import code_operands
from matchers.weights.blocks import Rows
from matchers.weights.weight import Floats
from matchers.weights.widths import CODEBOOK_LEVELS


class Codebook(NamedTuple):
    """The values were `table[codes]`."""

    codes: NDArray[np.uint8]
    table: Floats


def is_looked_up(codes: Expr) -> bool:
    """Whether the model itself stores these values as indices into a table, or as 4-bit floats."""
    return any(
        isinstance(expr, Lookup) or expr.dtype == ir.DataType.FLOAT4E2M1
        for expr in walk(codes, code_operands)
    )


def find_codebook(rows: Rows, n: int, k: int) -> Codebook | None:
    """None unless the values are finite, and few enough. The table is sorted, and ends in repeats."""
    codes, levels = np.empty((n, k), np.uint8), np.empty(0, np.float32)
    for window in slabs(n, k):
        # Adding 0 turns -0 into 0.
        values = rows(window).astype(np.float32, copy=False) + np.float32(0)
        while (found := _indices(values, levels)).missing.size:
            levels = np.append(levels, np.unique(found.missing[: 1 << 12]))
            if len(levels) > CODEBOOK_LEVELS or not np.isfinite(levels).all():
                return None
        window.of(codes)[...] = found.codes
    ranks = np.argsort(np.argsort(levels)).astype(np.uint8)
    for window in slabs(n, k):
        window.of(codes)[...] = np.take(ranks, window.of(codes))
    return Codebook(codes, np.pad(np.sort(levels), (0, CODEBOOK_LEVELS - len(levels)), "edge"))


class _Found(NamedTuple):
    codes: NDArray[np.uint8]
    missing: Floats
    """The values that are no level."""


def _indices(values: Floats, levels: Floats) -> _Found:
    """One pass of comparisons for each level, which numpy does several times as fast as a search."""
    codes = np.zeros(values.shape, np.uint8)
    for place, level in enumerate(levels, 1):
        codes += (values == level).view(np.uint8) * np.uint8(place)
    return _Found(codes - np.uint8(1), values[:0].ravel() if codes.all() else values[codes == 0])
