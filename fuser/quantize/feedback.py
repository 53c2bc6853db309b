"""Quantizes a float matrix for the inputs that it will see: each column makes up for the errors before it.

This is GPTQ (Frantar and others, 2022) in the form of LDLQ (Chee and others, 2023), which needs no inverse.
"""

from collections.abc import Sequence

import numpy as np

from fuser.formats import Scheme
from fuser.quantize.moments import Factor, Moments
from fuser.quantize.rounding import as_blocks, best_grid, levels_of, quantized
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Window
from matchers.weights.levels import Rows
from matchers.weights.weight import Weight

# Each column costs a few calls for each slab, so these slabs are larger than others.
_SLAB_ELEMENTS = 1 << 23
# Errors are passed on by one product for so many columns, then for fewer among those, then one by one.
_SPANS = (256, 16)
_SAMPLED_RUNS, _SAMPLED_RUN = 16, 4


def calibrated(
    rows: Rows,
    n: int,
    k: int,
    scheme: Scheme,
    moments: Moments,
    *,
    half: bool,
    norm: int | None = None,
    plain_share: float = 0.0,
) -> tuple[Weight, float] | None:
    """Like `quantized`, but for the least error in the product. The error that it gives is the plain one."""
    if not moments.rows:
        return quantized(rows, n, k, scheme, half=half, norm=norm)
    factor = moments.factor(plain_share)
    codes = np.empty((n, k), np.uint8)
    scale, zero = (np.empty((n, -(-k // scheme.block)), np.float32) for _ in range(2))
    error = total = 0.0
    count = -(-n * k // _SLAB_ELEMENTS)
    for window in (Window(0, n * i // count, n * (i + 1) // count) for i in range(count)):
        values = np.asarray(rows(window), np.float32)
        if not np.isfinite(values).all():
            return None
        step, origin = window.of(scale), window.of(zero)
        for part in slabs(len(values), 8 * k):
            blocks, weights = _weighted_blocks(part.of(values), factor.pivots, scheme.block)
            grid = best_grid(blocks, scheme, half=half, norm=norm, weights=weights)
            part.of(step).flat, part.of(origin).flat = grid
        window.of(codes)[...], errors = _swept(values, step, origin, scheme, factor)
        error += float(np.einsum("ij,ij->", errors, errors, dtype=np.float64))
        total += float(np.einsum("ij,ij->", values, values, dtype=np.float64))
    return Weight(codes, scheme.bits, scheme.block, scale, zero), (error / total) ** 0.5 if total else 0.0


def predicted_errors(
    rows: Rows, n: int, k: int, schemes: Sequence[Scheme], moments: Moments | None, plain_share: float = 0.0
) -> list[float]:
    """For each scheme, about the squared error that `calibrated` leaves in the product, from a few rows."""
    starts = np.unique(np.arange(_SAMPLED_RUNS) * n // _SAMPLED_RUNS // _SAMPLED_RUN) * _SAMPLED_RUN
    windows = (Window(0, start, min(start + _SAMPLED_RUN, n)) for start in starts.tolist())
    values = np.nan_to_num(
        np.concatenate([rows(window) for window in windows], dtype=np.float32), posinf=0, neginf=0
    )
    pivots = moments.factor(plain_share).pivots if moments and moments.rows else np.ones(k, np.float32)
    errors = []
    for scheme in schemes:
        blocks, weights = _weighted_blocks(values, pivots, scheme.block)
        step, origin = best_grid(blocks, scheme, half=False, weights=weights)
        error = levels_of(blocks, step, origin, scheme.bits) * step - blocks
        errors.append(float((np.square(error, dtype=np.float64) * weights).sum()) * n / len(values))
    return errors


def _weighted_blocks(values: Array, pivots: Array, block: int) -> tuple[Array, Array]:
    return as_blocks(values, block), np.tile(as_blocks(pivots[None], block), len(values))


def _swept(values: Array, step: Array, zero: Array, scheme: Scheme, factor: Factor) -> tuple[Array, Array]:
    """The codes of [rows, k] on the given grids, and their errors as [k, rows] in the order of rounding."""
    order, feedback, (wide, narrow) = factor.order, factor.feedback, _SPANS
    step, zero = np.ascontiguousarray(step.T), np.ascontiguousarray(zero.T)
    errors = np.empty(values.shape[::-1], np.float32)
    for window in slabs(len(values), 8 * len(order)):
        errors[:, window.start : window.stop] = window.of(values).take(order, axis=1).T
    codes = np.empty(errors.shape, np.uint8)
    for first in range(0, len(order), wide):
        wanted = errors[first : first + wide] + feedback[first : first + wide, :first] @ errors[:first]
        for start in range(first, first + len(wanted), narrow):
            near = wanted[start - first :][:narrow]
            near += feedback[start : start + narrow, first:start] @ errors[first:start]
            for at, column in enumerate(near, start):
                column += feedback[at, start:at] @ errors[start:at]
                block = order[at] // scheme.block
                levels = levels_of(column, step[block], zero[block], scheme.bits)
                codes[order[at]] = levels + zero[block]
                errors[at] -= levels * step[block]
    return codes.T, errors
