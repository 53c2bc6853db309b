"""Quantizes a float matrix for the inputs that it will see: each column makes up for the errors before it.

This is GPTQ (Frantar and others, 2022) in the form of LDLQ (Chee and others, 2023), which needs no inverse.
The columns of a block follow each other, so that it is rounded on several grids, and the best is kept.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from fuser.formats import Scheme
from fuser.quantize.moments import Factor, Moments
from fuser.quantize.rounding import as_blocks, best_grid, grids, levels_of, narrowed, quantized, relative
from matchers.lazy.expr import Array, Window
from matchers.weights.levels import Rows
from matchers.weights.weight import Weight

# Each column costs a few calls for each slab of rows, but a block on all its grids should fit the cache.
_SLAB_ROWS = 2048
# Errors are passed on by one product for so many columns, then for a block, a run in it, and a column.
_PANEL, _RUN = 256, 8
# The least and the most of the steps that are tried, as shares of the one that just spans a block.
_SHARES = {2: (0.55, 0.9), 3: (0.76, 1.0), 4: (0.89, 1.03), 5: (0.95, 1.03), 6: (0.98, 1.04), 8: (1.0, 1.02)}
_GRIDS = 5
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
    count = -(-n // _SLAB_ROWS)
    for window in (Window(0, n * i // count, n * (i + 1) // count) for i in range(count)):
        values = np.asarray(rows(window), np.float32)
        if not np.isfinite(values).all():
            return None
        errors = np.empty(values.shape[::-1], np.float32)
        for span, carried in _blocks(factor, scheme.block, errors):
            order = factor.order[span]
            first, within = int(order.min()), order % scheme.block
            columns, block = slice(first, first + len(order)), first // scheme.block
            own = values[:, columns].copy().T[within]
            levels, step, origin = _rounded(own, carried, factor, span, scheme, half, norm)
            errors[span] = own - levels * step
            window.of(codes)[:, columns] = (levels + origin).astype(np.uint8)[np.argsort(within)].T
            window.of(scale)[:, block], window.of(zero)[:, block] = step, origin
        error += float(np.einsum("ij,ij->", errors, errors, dtype=np.float64))
        total += float(np.einsum("ij,ij->", values, values, dtype=np.float64))
    return Weight(codes, scheme.bits, scheme.block, scale, zero), (error / total) ** 0.5 if total else 0.0


def predicted_errors(
    rows: Rows, n: int, k: int, schemes: Sequence[Scheme], moments: Moments | None, plain_share: float = 0.0
) -> list[float]:
    """For each scheme, about the squared error that `calibrated` leaves in the product, from a few rows."""
    starts = np.unique(np.arange(_SAMPLED_RUNS) * n // _SAMPLED_RUNS // _SAMPLED_RUN) * _SAMPLED_RUN
    windows = (Window(0, start, min(start + _SAMPLED_RUN, n)) for start in starts.tolist())
    values = np.concatenate([rows(window) for window in windows], dtype=np.float32)
    values[~np.isfinite(values)] = 0
    pivots = moments.factor(plain_share).pivots if moments and moments.rows else np.ones(k, np.float32)
    errors = []
    for scheme in schemes:
        blocks = as_blocks(values, scheme.block)
        weights = np.tile(as_blocks(pivots[None], scheme.block), len(values))
        step, origin = best_grid(blocks, scheme, half=False, weights=weights)
        error = levels_of(blocks, step, origin, scheme.bits) * step - blocks
        errors.append(float((np.square(error, dtype=np.float64) * weights).sum()) * n / len(values))
    return errors


def _blocks(factor: Factor, block: int, errors: Array) -> Iterator[tuple[slice, Array]]:
    """Each block's place in the order, and what it takes of the `errors` that the caller has set by then."""
    edges = np.flatnonzero(np.diff(factor.order // block, prepend=-1, append=-1)).tolist()
    count = _PANEL // block
    for panel in (edges[at : at + count + 1] for at in range(0, len(edges) - 1, count)):
        first, last = panel[0], panel[-1]
        far = factor.feedback[first:last, :first] @ errors[:first]
        for start, stop in pairwise(panel):
            near = factor.feedback[start:stop, first:start] @ errors[first:start]
            yield slice(start, stop), near + far[start - first : stop - first]


def _rounded(
    own: Array, carried: Array, factor: Factor, span: slice, scheme: Scheme, half: bool, norm: int | None
) -> tuple[Array, Array, Array]:
    """The levels of one block of [columns, rows], and each row's step and zero point."""
    order, feedback = factor.order[span], np.tril(factor.feedback[span, span])
    pivots, each = factor.pivots[order], np.arange(own.shape[1])
    # The values that would best make up for earlier blocks, if this one were not rounded.
    wanted = own + np.linalg.inv(feedback) @ carried

    stored = np.zeros((scheme.block, len(each)), np.float32)
    stored[order % scheme.block], size = relative(wanted)
    steps, zeros = grids(stored, scheme, norm, np.linspace(*_SHARES[scheme.bits], _GRIDS).tolist())
    steps = narrowed(steps * size, half)
    errors = wanted[:, None] / steps
    errors += zeros
    costs = _sweep(errors.reshape(len(own), -1), feedback, pivots, 2**scheme.bits - 1).reshape(steps.shape)
    best = np.argmin(costs * np.square(steps / steps[0]), axis=0)
    step, error = steps[best, each], errors.reshape(len(own), -1).take(best * len(each) + each, axis=1)
    levels = np.rint(wanted / step - error)

    # Least squares corrects the step for these levels.
    whitening = feedback * np.sqrt(pivots)[:, None]
    along, left = whitening @ levels, whitening @ error
    change = np.einsum("ij,ij->j", along, left) / np.maximum(np.einsum("ij,ij->j", along, along), 1e-20)
    return levels, narrowed(step * (1 + np.clip(change, -0.5, 0.5)), half), zeros[best, each]


def _sweep(values: Array, feedback: Array, pivots: Array, top: int) -> Array:
    """Rounds [columns, tries] to codes up to `top`. Leaves the errors there, and gives each try's cost."""
    costs, code = np.zeros_like(values[0]), np.empty_like(values[0])
    for start in range(0, len(values), _RUN):
        stop = start + _RUN
        wanted = feedback[start:stop, :start] @ values[:start]
        for at, column in enumerate(wanted, start):
            column += feedback[at, start : at + 1] @ values[start : at + 1]
            np.rint(column, out=code).clip(0, top, out=code)
            values[at] -= code
            column -= code
        costs += pivots[start:stop] @ np.square(wanted, out=wanted)
    return np.asarray(costs)
