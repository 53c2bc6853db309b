"""Quantizes a float matrix without data: each block takes the scale that leaves it the least error."""

import numpy as np

from fuser.kernels.tiled import EVEN_CODE_NORM, half_norms
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array
from matchers.weights.levels import Rows
from matchers.weights.weight import Weight

BLOCK = 32
# Normal weights are off by 0.8% in the longest. Outliers raise that, as each coarsens its whole block.
_LONG_BLOCKS, _LONG_BLOCKS_ERROR = (128, 64, BLOCK), 0.01
# The steps that are tried, as shares of the one that just spans a block. Those under 1 clip its extremes,
# and each moves the grid against the values. Least squares then corrects the best.
_SHARES = {4: (1.04, 1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.81), 8: (1.0, 1.008, 1.016)}
# Scales in this range are rounded to float16 before the codes are chosen, which halves their bytes.
_HALF_RANGE = (2.0**-20, 65504.0)
_TINY = np.float32(1e-35)


def for_long_sums(
    rows: Rows, n: int, k: int, *, half: bool, longest: int | None = None
) -> tuple[Weight, float] | None:
    """8 bits of a small norm, in the longest blocks that K fills and that keep the error low."""
    for block in (size for size in _LONG_BLOCKS if -k % size < BLOCK and size <= (longest or size)):
        result = quantized(rows, n, k, 8, half=half, block=block, norm=EVEN_CODE_NORM)
        if result is None or result[1] <= _LONG_BLOCKS_ERROR:
            break
    return result


def quantized(
    rows: Rows, n: int, k: int, bits: int, *, half: bool, block: int = BLOCK, norm: int | None = None
) -> tuple[Weight, float] | None:
    """The weight, and the norm of its error over its own. None if a value is not finite.

    4 bits get a zero point for each block; 8 bits gain little from one. With `half`, all scales are float16.
    `norm` is what the `code_norm` of 8 bits should be, give or take their rounding.
    """
    codes = np.empty((n, k), np.uint8)
    scale, zero = (np.empty((n, -(-k // block)), np.float32) for _ in range(2))
    error = total = 0.0
    for window in slabs(n, 8 * k):
        values = np.asarray(rows(window), np.float32)
        if not np.isfinite(values).all():
            return None
        # One block a column, so that numpy reduces whole rows at a time.
        blocks = np.ascontiguousarray(np.pad(values, [(0, 0), (0, -k % block)]).reshape(-1, block).T)
        step, origin = _best_grid(blocks, bits, norm)
        step = _narrowed(step, half)
        levels = _levels(blocks, step, origin, bits)
        error += float(np.square(levels * step - blocks, dtype=np.float64).sum())
        total += float(np.square(blocks, dtype=np.float64).sum())
        window.of(codes)[...] = (levels + origin).T.reshape(len(values), -1)[:, :k]
        window.of(scale)[...] = step.reshape(len(values), -1)
        window.of(zero)[...] = origin.reshape(len(values), -1)
    return Weight(codes, bits, block, scale, zero), (error / total) ** 0.5 if total else 0.0


def _best_grid(blocks: Array, bits: int, norm: int | None) -> tuple[Array, Array]:
    """The step and the zero point of each block."""
    top = 2**bits - 1
    # Relative to each block's largest value, no square overflows or vanishes.
    size = np.abs(blocks).max(axis=0)
    size[size < _TINY] = 1
    blocks = blocks / size
    low, high = np.minimum(blocks.min(axis=0), 0), np.maximum(blocks.max(axis=0), 0)
    spanning = np.maximum(high - low, 1) / top if bits == 4 else np.full_like(low, 1 / (top // 2))
    if norm is not None:
        spanning = np.maximum(spanning, half_norms(blocks).max(axis=(0, 1)) / norm)
    best, best_step, best_zero = np.zeros_like(low), spanning, np.full_like(low, 2 ** (bits - 1))
    for share in _SHARES[bits]:
        step, zero = spanning * np.float32(share), best_zero
        if bits == 4:
            zero = np.clip(np.rint(top / 2 - (high + low) / (2 * step)), 0, top)
        levels = _levels(blocks, step, zero, bits)
        along, squares = np.einsum("ij,ij->j", levels, blocks), np.einsum("ij,ij->j", levels, levels)
        fitted = along / np.maximum(squares, 1)
        # With the best scale for these codes, the error is the block's own square less this.
        kept = along * fitted if bits == 4 else _kept(blocks, levels, fitted)
        better = kept > best
        best, best_step, best_zero = (
            np.where(better, new, old) for new, old in ((kept, best), (fitted, best_step), (zero, best_zero))
        )
    return best_step * size, best_zero


def _kept(blocks: Array, levels: Array, step: Array) -> Array:
    """The inverse of the error. At 8 bits it is too small a part of the block's square for float32."""
    error = levels * step - blocks
    return np.asarray((step > 0) / (np.einsum("ij,ij->j", error, error) + _TINY))


def _levels(blocks: Array, step: Array, zero: Array, bits: int) -> Array:
    """The codes less their zero point."""
    levels: Array = blocks / step
    np.rint(levels, out=levels)
    np.maximum(levels, -zero, out=levels)
    return np.asarray(np.minimum(levels, 2**bits - 1 - zero, out=levels))


def _narrowed(step: Array, half: bool) -> Array:
    least, most = _HALF_RANGE
    rounded = np.clip(step, np.finfo(np.float16).smallest_subnormal, most).astype(np.float16)
    fits = half | ((step >= least) & (step <= most))
    return np.where(fits, rounded, step).astype(np.float32)
