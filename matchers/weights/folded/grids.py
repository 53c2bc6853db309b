"""Fits `(first + codes) * step` to each of many groups of floats at once."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from matchers.lazy.expr import Array

# A value may be this many epsilons of its group's largest off the grid: its own rounding, and that of the
# two ends from which the step is measured.
_EPSILONS = 3
# Any floats lie on a grid that is as fine as their own rounding. On a true one they miss by no more than this
# share of a step, and a step is wider than their rounding: 8 bits in float16 just are.
_SHARE_OF_A_STEP, _FINEST_STEP = 0.27, 1.3
# Elements in one array while several counts of steps are tried side by side.
_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class GridKind:
    bits: int
    through_zero: bool
    """Whether the zero points are whole numbers."""


@dataclass(frozen=True, eq=False)
class Grids:
    codes: NDArray[np.uint8]
    """[groups, size], from 0 in each group."""
    first: Array
    """[groups]: the lowest value, in steps. Whole for a grid through zero."""
    step: Array


def fit_grids(values: Array, kind: GridKind, epsilon: float) -> Grids | None:
    """`values` is [groups, size], in float32. None unless every group lies on such a grid."""
    if not np.isfinite(values).all():
        return None
    # Groups run along the second axis from here on, so that numpy reduces whole rows at a time.
    points = np.hstack([values, np.zeros((len(values), int(kind.through_zero)), np.float32)])
    points = np.ascontiguousarray(np.sort(points).T, np.float64)
    low, span = points[0], points[-1] - points[0]
    slack = _EPSILONS * epsilon * np.maximum(-points[0], points[-1])
    # A zero point may lie one step outside the codes, as GPTQ's does.
    counts = _step_counts(points - low, span, slack, 2**kind.bits - 1 + kind.through_zero)
    if counts is None:
        return None
    step = np.where(span > 0, span / counts, np.where(low != 0, np.abs(low), 1))
    if _blurs(points, step, slack):
        return None
    exact = np.ascontiguousarray(values.T, np.float64)
    levels = np.rint((exact - low) / step)
    lowest = levels.min(axis=0)
    codes = levels - lowest
    if codes.max() >= 2**kind.bits:
        return None
    if kind.through_zero:
        first = lowest + np.rint(low / step)
        step = _slope(codes + first, exact, step)
    else:
        step = _slope(codes - codes.mean(axis=0), exact, step)
        first = exact.mean(axis=0) / step - codes.mean(axis=0)
    return Grids(codes.T.astype(np.uint8), first, step)


def _blurs(points: Array, step: Array, slack: Array) -> bool:
    """Whether the grid fits only because small values vanish beside a large one. They may still matter.

    Folding gives equal codes equal values, and leaves few that are no larger than the others' rounding.
    """
    levels = np.rint((points - points[0]) / step)
    merged = (levels[1:] == levels[:-1]) & (points[1:] != points[:-1])
    faint = np.count_nonzero((points != 0) & (np.abs(points) <= slack))
    return bool(merged.any() or 4 * faint > points.size)


def _step_counts(points: Array, span: Array, slack: Array, most: int) -> Array | None:
    """For each group, into how many equal steps its span divides. Its points are sorted, from 0."""
    gaps = np.diff(points, axis=0)
    narrowest = np.where(gaps > slack, gaps, np.inf).min(axis=0, initial=np.inf)
    counts: Array = np.clip(np.rint(span / narrowest), 1, most)
    # Mostly two values are neighbours on the grid. In the other groups every count is tried.
    open_ = np.flatnonzero(~_fits(points, span, slack, counts))
    start = 1
    while len(open_) and start <= most:
        stop = min(start + max(1, _AT_ONCE // (len(open_) * len(points))), most + 1)
        tried = np.arange(start, stop)[:, None]
        fits = _fits(points[:, None, open_], span[open_], slack[open_], tried)
        counts[open_] = start + fits.argmax(axis=0)
        open_, start = open_[~fits.any(axis=0)], stop
    return None if len(open_) else counts


def _fits(points: Array, span: Array, slack: Array, counts: Array) -> Array:
    step = np.where(span > 0, span, 1) / counts
    levels = points / step
    miss = np.abs(levels - np.rint(levels)).max(axis=0) * step
    close = miss <= np.minimum(slack, _SHARE_OF_A_STEP * step)
    return np.asarray((span == 0) | (close & (step > _FINEST_STEP * slack)))


def _slope(levels: Array, values: Array, otherwise: Array) -> Array:
    """By least squares, which averages the values' rounding away."""
    squares = np.einsum("ij,ij->j", levels, levels)
    along = np.einsum("ij,ij->j", levels, values)
    return np.asarray(np.divide(along, squares, out=otherwise.copy(), where=squares > 0))
