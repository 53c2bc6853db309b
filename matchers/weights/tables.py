"""What a float matrix's values tell: that no training made them, or that one scale cannot span them.

A learned matrix looks like noise, in which no value follows from those around it.
"""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Window
from matchers.weights.levels import Rows, is_whole

_ROWS, _LINES, _LINE_LENGTH = 128, 32, 512
_MOST = 0.85
# Enough for a window times a sine, or for sines and cosines in turns.
_ORDER = 8
# Of a line's own spread. Rounding to bfloat16 stays under it, and a learned table of positions far above.
_NOISE = 0.02
# A value is drowned by one that is this much larger. 8 bits then round it to zero, by a wide margin.
_SPAN = 4096
# The share of a matrix that may drown, of values above each size. Dead channels leave many tiny weights.
_MAY_DROWN = {1e-4: 0.05, 1e-12: 0.3}
# Masks begin at -1e4.
_HUGE = 8192
_EVERY = 8


def is_computed(rows: Rows, n: int) -> bool:
    with np.errstate(all="ignore"):
        return _in_all_parts(rows, n, lambda x: _repeats(x) or _spreads(x) or _follows(x) or _follows(x.T))


def holds_whole_numbers(rows: Rows, n: int) -> bool:
    """Above a bound every float is whole."""
    return _in_all_parts(rows, n, lambda x: is_whole(x) and np.median(np.abs(x)) < 2**24)


def _in_all_parts(rows: Rows, n: int, test: Callable[[Array], object]) -> bool:
    """The middle, first and last rows. An embedding may begin or end with unused ones, all alike."""
    starts = dict.fromkeys(max(n - _ROWS, 0) * half // 2 for half in (1, 0, 2))
    parts = (np.asarray(rows(Window(0, start, min(start + _ROWS, n))), np.float64) for start in starts)
    verdicts = (test(x) for x in parts if x.any())
    return bool(next(verdicts, False)) and all(verdicts)


def _repeats(x: Array) -> bool:
    """Most values are those of a neighbour: masks, grids, running sums, tables of relative positions."""
    pairs = (x[1:], x[:-1]), (x[:, 1:], x[:, :-1]), (x[1:, 1:], x[:-1, :-1]), (x[1:, :-1], x[:-1, 1:])
    return any(np.count_nonzero(a[a == b]) > _MOST * np.count_nonzero((a != 0) | (b != 0)) for a, b in pairs)


def _spreads(x: Array) -> bool:
    """Each line picks or averages: permutations, interpolation, filter banks. Pruning leaves both signs."""
    sizes = np.abs(x)
    counts = sizes > sizes.max() / 1000
    is_sparse = counts.mean() < 0.25
    if is_sparse and (x.min() >= 0 or x.max() <= 0 or (np.count_nonzero(x, axis=1) <= 1).all()):
        return True
    # Noise around a large mean has even sums too.
    return x.mean() ** 2 < x.var() and any(_are_even(x.sum(axis)) for axis in (0, 1))


def _are_even(sums: Array) -> bool:
    usual = np.median(sums := sums[sums != 0]) if sums.any() else 0
    return len(sums) > _ORDER and bool(np.mean(np.abs(sums - usual) < _NOISE * abs(usual)) > _MOST)


def _follows(x: Array) -> bool:
    """In most rows each value is a fixed sum of those before it: ramps, powers, waves, any smooth curve."""
    lines = x[:: -(-len(x) // _LINES) | 1, :_LINE_LENGTH]
    order = min(_ORDER, lines.shape[1] // 4)
    lines = lines[(np.ptp(lines[:, order:], axis=1) > 0) & np.isfinite(lines).all(axis=1)]
    if not order or len(lines) < _ORDER:
        return False
    lagged = sliding_window_view(lines, order + 1, axis=1)
    lagged = lagged - lagged.mean(axis=1, keepdims=True)
    # The last element of R is what a least-squares fit leaves of the last column.
    left = np.abs(np.linalg.qr(lagged, mode="r"))[:, -1, -1]
    return bool(np.mean(left < _NOISE * np.linalg.norm(lagged[..., -1], axis=1)) > 0.6)


def why_out_of_range(rows: Rows, n: int, k: int, block: int) -> str | None:
    """Whether one scale for each block would lose its small values. It looks closely at some of the rows."""
    drowned, total = np.zeros(len(_MAY_DROWN)), 0
    for index, window in enumerate(slabs(n, k)):
        x = np.asarray(rows(window), np.float32)
        if not np.isfinite(largest := np.maximum(x.max(), -x.min())):
            return "it holds NaN or Inf"
        if index % _EVERY and largest <= _HUGE:
            continue
        sizes = np.pad(np.abs(x), ((0, 0), (0, -k % block)), "edge").reshape(-1, block)
        peaks = sizes.max(axis=1)
        is_small = sizes < peaks[:, None] / _SPAN
        if largest > _HUGE and is_small[peaks > _HUGE].mean() > min(_MAY_DROWN.values()):
            return "it holds huge values beside small ones, as a mask does, and one scale cannot span both"
        drowned += [np.count_nonzero(sizes[is_small] > least) for least in _MAY_DROWN]
        total += sizes.size
    is_lost = (drowned > total * np.array([*_MAY_DROWN.values()])).any()
    return "its columns differ so much in size that one scale cannot span them" if is_lost else None
