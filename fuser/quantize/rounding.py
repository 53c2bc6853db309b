"""Quantizes a float matrix without data: each block takes the scale that leaves it the least error."""

from collections.abc import Sequence

import numpy as np

from fuser.formats import BLOCK, Scheme
from fuser.kernels.tiled import EVEN_CODE_NORM, half_norms
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array
from matchers.weights.levels import Rows
from matchers.weights.weight import Weight

BLOCKS = (BLOCK, 64, 128)
# Normal weights are off by 0.8% in the longest. Outliers raise that, as each coarsens its whole block.
_LONG_BLOCKS_ERROR = 0.01
# The steps that are tried, as shares of the one that just spans a block. Those under 1 clip its extremes,
# and each moves the grid against the values. Least squares then corrects the best.
_SHARES = {
    2: (1.0, 0.9, 0.82, 0.74, 0.67, 0.6, 0.53, 0.46),
    3: (1.0, 0.95, 0.9, 0.86, 0.82, 0.78, 0.73, 0.68),
    4: (1.04, 1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.81),
    5: (1.06, 1.04, 1.02, 1.0, 0.98, 0.96, 0.94, 0.92),
    6: (1.05, 1.035, 1.02, 1.01, 1.0, 0.99, 0.98, 0.965),
    8: (1.0, 1.008, 1.016),
}
# Scales in this range are rounded to float16 before the codes are chosen, which halves their bytes.
HALF_RANGE = (2.0**-20, 65504.0)
_TINY = np.float32(1e-35)


def for_long_sums(
    rows: Rows, n: int, k: int, *, half: bool, longest: int | None = None
) -> tuple[Weight, float] | None:
    """8 bits of a small norm, in the longest blocks that K fills and that keep the error low."""
    for block in (size for size in BLOCKS[::-1] if -k % size < BLOCK and size <= (longest or size)):
        result = quantized(rows, n, k, Scheme(8, block, False), half=half, norm=EVEN_CODE_NORM)
        if result is None or result[1] <= _LONG_BLOCKS_ERROR:
            break
    return result


def quantized(
    rows: Rows, n: int, k: int, scheme: Scheme, *, half: bool, norm: int | None = None
) -> tuple[Weight, float] | None:
    """The weight, and the norm of its error over its own. None if a value is not finite.

    With `half`, all scales are float16. `norm` is what the `code_norm` of 8 bits should be, give or take
    their rounding.
    """
    codes = np.empty((n, k), np.uint8)
    scale, zero = (np.empty((n, -(-k // scheme.block)), np.float32) for _ in range(2))
    error = total = 0.0
    for window in slabs(n, 8 * k):
        values = np.asarray(rows(window), np.float32)
        if not np.isfinite(values).all():
            return None
        blocks = as_blocks(values, scheme.block)
        step, origin = best_grid(blocks, scheme, half=half, norm=norm)
        levels = levels_of(blocks, step, origin, scheme.bits)
        error += float(np.square(levels * step - blocks, dtype=np.float64).sum())
        total += float(np.square(blocks, dtype=np.float64).sum())
        window.of(codes)[...] = (levels + origin).T.reshape(len(values), -1)[:, :k]
        window.of(scale)[...] = step.reshape(len(values), -1)
        window.of(zero)[...] = origin.reshape(len(values), -1)
    return Weight(codes, scheme.bits, scheme.block, scale, zero), (error / total) ** 0.5 if total else 0.0


def as_blocks(values: Array, block: int) -> Array:
    """One block a column, so that numpy reduces whole rows at a time. Zeros fill a row's last block."""
    if short := -values.shape[1] % block:
        values = np.pad(values, [(0, 0), (0, short)])
    return np.ascontiguousarray(values.reshape(-1, block).T)


def best_grid(
    blocks: Array, scheme: Scheme, *, half: bool, norm: int | None = None, weights: Array | None = None
) -> tuple[Array, Array]:
    """The step and the zero point of each block. `weights` say what each value's squared error costs."""
    bits, shares = scheme.bits, _SHARES[scheme.bits]
    blocks, size = relative(blocks)
    steps, zeros = grids(blocks, scheme, norm, shares)
    best, best_step, best_zero = (
        np.zeros_like(size),
        steps[shares.index(1)],
        np.full_like(size, 2 ** (bits - 1)),
    )
    for step, zero in zip(steps, zeros, strict=True):
        levels = levels_of(blocks, step, zero, bits)
        weighted = levels if weights is None else levels * weights
        along, squares = np.einsum("ij,ij->j", weighted, blocks), np.einsum("ij,ij->j", weighted, levels)
        fitted = along / np.maximum(squares, _TINY)
        # With the best scale for these codes, the error is the block's own square less this.
        kept = along * fitted if bits < 8 else _kept(blocks, levels, fitted, weights)
        better = kept > best
        best, best_step, best_zero = (
            np.where(better, new, old) for new, old in ((kept, best), (fitted, best_step), (zero, best_zero))
        )
    return narrowed(best_step * size, half), best_zero


def relative(blocks: Array) -> tuple[Array, Array]:
    """Each block over its largest value, so that no square overflows or vanishes, and those values."""
    size = np.abs(blocks).max(axis=0)
    size[size < _TINY] = 1
    return blocks / size, size


def grids(blocks: Array, scheme: Scheme, norm: int | None, shares: Sequence[float]) -> tuple[Array, Array]:
    """The steps and zero points to try on `relative` blocks, as [shares, blocks]."""
    top = 2**scheme.bits - 1
    low, high = np.minimum(blocks.min(axis=0), 0), np.maximum(blocks.max(axis=0), 0)
    if scheme.zero_point:
        spanning = np.maximum(high - low, 1) / top
    elif scheme.bits == 8:
        spanning = np.full_like(low, 1 / (top // 2))
    else:
        # There is one level more below zero, and the step's sign turns that side to the largest value.
        spanning = np.where(high > -low, np.float32(-2 / top), np.float32(2 / top))
    if norm is not None:
        spanning = np.maximum(spanning, half_norms(blocks).max(axis=(0, 1)) / norm)
    steps = spanning * np.array(shares, np.float32)[:, None]
    if scheme.zero_point:
        return steps, np.clip(np.rint(top / 2 - (high + low) / (2 * steps)), 0, top)
    return steps, np.full_like(steps, 2 ** (scheme.bits - 1))


def _kept(blocks: Array, levels: Array, step: Array, weights: Array | None) -> Array:
    """The inverse of the error. At 8 bits it is too small a part of the block's square for float32."""
    error = levels * step - blocks
    weighted = error if weights is None else error * weights
    return np.asarray((step > 0) / (np.einsum("ij,ij->j", weighted, error) + _TINY))


def levels_of(blocks: Array, step: Array, zero: Array, bits: int) -> Array:
    """The codes less their zero point."""
    levels: Array = blocks / step
    np.rint(levels, out=levels)
    np.maximum(levels, -zero, out=levels)
    return np.asarray(np.minimum(levels, 2**bits - 1 - zero, out=levels))


def narrowed(step: Array, half: bool) -> Array:
    least, most = HALF_RANGE
    size = np.abs(step)
    rounded = np.clip(size, np.finfo(np.float16).smallest_subnormal, most).astype(np.float16)
    fits = half | ((size >= least) & (size <= most))
    return np.asarray(np.copysign(np.where(fits, rounded, size), step), np.float32)
