"""Rounds a matrix for a runtime's integer product: mixed along K, and with one scale for each column."""

from dataclasses import replace
from functools import cache

import numpy as np

from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Window
from matchers.weights.consumers.use import Link, Use, link
from matchers.weights.integer_kernels import LARGEST_PAIR, pair_sums
from matchers.weights.levels import Rows
from matchers.weights.row_products import MIXER, ZERO
from matchers.weights.weight import Weight

_TINY = np.float32(1e-30)


def mixed(rows: Rows) -> Rows:
    """Mixing twice gives the rows back."""

    def read(window: Window) -> Array:
        values = np.asarray(rows(window), np.float32)
        return np.asarray(values.reshape(-1, len(MIXER)) @ MIXER).reshape(values.shape)

    return read


def in_columns(rows: Rows, n: int, k: int) -> tuple[Weight, float] | None:
    """The mixed weight, and the norm of its error over its own. None if a value is not finite."""
    codes, scale = np.empty((n, k), np.uint8), np.empty((n, 1), np.float32)
    error = total = 0.0
    for window in slabs(n, 8 * k):
        with np.errstate(all="ignore"):
            values = mixed(rows)(window)
            largest = np.maximum(np.abs(values).max(axis=1), pair_sums(values).max(axis=1))
        if not np.isfinite(largest).all():
            return None
        # Rounding adds at most one to the sum of a pair.
        step = np.maximum(largest, _TINY)[:, None] / np.float32(LARGEST_PAIR - 1)
        levels = np.rint(values / step)
        error += float(np.square(levels * step - values, dtype=np.float64).sum())
        total += float(np.square(values, dtype=np.float64).sum())
        window.of(codes)[...], window.of(scale)[...] = levels + ZERO, step
    return Weight(codes, 8, k, scale, np.full_like(scale, ZERO)), (error / total) ** 0.5 if total else 0.0


def with_mixing(use: Use, k: int) -> Use:
    """The activations' rank must be known."""
    assert use.rank is not None
    return replace(use, before=(*use.before, *_mixing(use.rank, k)))


@cache  # Products of one activation share the nodes of the very same links.
def _mixing(rank: int, k: int) -> tuple[Link, ...]:
    rows, width = [0] * (rank - 1), len(MIXER)
    return link("Reshape", [*rows, k // width, width]), Link("MatMul", [MIXER]), link("Reshape", [*rows, k])
