"""From a float matrix back to the codes, scales and zero points that it was folded from.

A few rows give a guess at which columns share a grid, `(first + codes) * step`. That is then fitted to all.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Window
from matchers.weights.levels import SMALLEST_GROUP, Rows
from matchers.weights.weight import EPSILON, Weight, group_extremes, per_column
from matchers.weights.widths import ALL_BITS

# A value may be this many epsilons of its group's largest off the grid: its own rounding, and that of the
# two ends from which the step is measured.
_EPSILONS = 3
# Any floats lie on a grid that is as fine as their own rounding. On a true one they miss by no more than this
# share of a step, and a step is wider than their rounding: 8 bits in float16 just are.
_SHARE_OF_A_STEP, _FINEST_STEP = 0.27, 1.3
# Elements in one array while several counts of steps are tried side by side.
_AT_ONCE = 1 << 17
# Rows that are looked at for groups in order, and for scattered ones.
FEW_ROWS, MANY_ROWS = 16, 128
# Two columns of one group have the same 4-bit code in about a tenth of the rows. Two others of 16-bit floats
# are equal in about one row of 300.
_COINCIDING = 1 / 32
# By the bits. Fewer values could lie on one of so many grids by chance.
_SMALLEST = {4: SMALLEST_GROUP, 8: 2 * SMALLEST_GROUP}
# Fewer rows or elements than these could lie on a grid by chance.
_FEWEST_ROWS, _FEWEST_ELEMENTS = 4, 256
# Each wrong guess may cost a pass over the matrix.
_MOST_GUESSES = 6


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


@dataclass(frozen=True, eq=False)
class Grouping:
    kind: GridKind
    size: int
    order: NDArray[np.int64] | None = None
    """The columns sorted into their groups, where they are not in order already."""

    def groups(self, rows: Array) -> Array:
        """[rows * groups, size]. A short last group repeats its last value."""
        rows = rows if self.order is None else rows[:, self.order]
        if spare := -rows.shape[1] % self.size:
            rows = np.pad(rows, [(0, 0), (0, spare)], "edge")
        return rows.reshape(-1, self.size)


def may_have_grids(corner: Array, epsilon: float) -> bool:
    """By the first rows and columns of a matrix. An ordinary one fails on its first few values."""
    fits = (
        fit_grids(corner[:FEW_ROWS, :size], GridKind(bits, False), epsilon)
        for bits, size in _SMALLEST.items()
    )
    return any(fits) or _has_companions(corner)


def groupings(rows: Array, epsilon: float) -> Iterator[Grouping]:
    """Those that fit the rows, with the narrowest codes and the largest groups first."""
    few = rows[:: max(1, len(rows) // FEW_ROWS)]
    for bits in _SMALLEST:
        for size, order in _layouts(rows, few, bits, epsilon):
            for through_zero in (True, False):
                grouping = Grouping(GridKind(bits, through_zero), size, order)
                if fit_grids(grouping.groups(few), grouping.kind, epsilon) is not None:
                    yield grouping


def _layouts(
    rows: Array, few: Array, bits: int, epsilon: float
) -> Iterator[tuple[int, NDArray[np.int64] | None]]:
    run = _first_run(few, GridKind(bits, False), epsilon)
    # The run goes on past its group where the next columns are zero, or have the same scale in these rows.
    powers = (1 << power for power in range(run.bit_length() - 1, -1, -1))
    for size in dict.fromkeys((run, run // SMALLEST_GROUP * SMALLEST_GROUP, *powers)):
        if size >= _SMALLEST[bits]:
            yield size, None
    if bits == 4 and (found := _scattered(rows, epsilon)) is not None:
        yield found


def _first_run(rows: Array, kind: GridKind, epsilon: float) -> int:
    """How many of the first columns lie on one grid in every row."""
    fitting, failing = 0, rows.shape[1] + 1
    while failing - fitting > 1:
        middle = min(2 * max(fitting, SMALLEST_GROUP), (fitting + failing) // 2)
        if fit_grids(rows[:, :middle], kind, epsilon) is None:
            failing = middle
        else:
            fitting = middle
    return fitting


def _coincidences(rows: Array, column: int) -> Array:
    """In how many rows each column has this one's value. Zero lies on every grid, and says nothing."""
    own = rows[:, column, None]
    return np.asarray(((rows == own) & (own != 0)).sum(axis=0))


def _has_companions(rows: Array) -> bool:
    least = max(2, _COINCIDING * len(rows))
    tried = range(min(4, rows.shape[1]))
    companions = sum(int((_coincidences(rows, column) >= least).sum()) - 1 for column in tried)
    return companions >= len(tried)


def _scattered(rows: Array, epsilon: float) -> tuple[int, NDArray[np.int64]] | None:
    """GPTQ's act-order spreads a group's columns all over. They are known by the values that they share."""
    if not _has_companions(rows):
        return None
    free, groups = np.arange(rows.shape[1]), []
    while len(free):
        members = _group_of_first(rows[:, free])
        groups.append(free[members])
        free = free[~members]
        # A codebook's columns share values too, and sorting all of them takes time in the square of K.
        on_a_grid = fit_grids(rows[:FEW_ROWS, groups[-1]], GridKind(4, False), epsilon) is not None
        if not on_a_grid or sum(len(group) < SMALLEST_GROUP for group in groups) > 1:
            return None
    groups.sort(key=len, reverse=True)
    size = len(groups[0])
    if size < SMALLEST_GROUP or any(len(group) != size for group in groups[:-1]):
        return None
    return size, np.concatenate(groups)


def _group_of_first(rows: Array) -> NDArray[np.bool_]:
    """A member shares few values with any one other, but most of them with the group as a whole."""
    members = _coincidences(rows, 0) >= max(2, _COINCIDING * len(rows))
    members[0] = True
    counted = (rows != 0).sum(axis=0)
    for _ in range(4):
        # Each value meets itself in a member, and that is no evidence.
        known = np.sort(rows[:, members])
        met = [
            np.searchsorted(x, y, "right") - np.searchsorted(x, y) for x, y in zip(known, rows, strict=True)
        ]
        shared = ((np.array(met) > members) & (rows != 0)).sum(axis=0)
        members = shared > np.maximum(counted, 1) * min(0.25, _COINCIDING * members.sum())
        members[0] = True
    return np.asarray(members)


def is_large_enough(n: int, k: int) -> bool:
    return n >= _FEWEST_ROWS and k >= SMALLEST_GROUP and n * k >= _FEWEST_ELEMENTS


def recovered(rows: Rows, n: int, k: int, dtype: ir.DataType) -> Iterator[Weight]:
    """The weights that the matrix may be, the narrowest first. The proof has the last word."""
    sample = np.asarray(rows(Window(0, 0, min(n, MANY_ROWS))), np.float32)
    if not _looks_learned(sample):
        return
    # Whole numbers may be counts or indices, and only a grid through zero gives them back exactly.
    whole = bool((sample == np.rint(sample)).all())
    guesses = (x for x in groupings(sample, EPSILON[dtype]) if x.kind.through_zero or not whole)
    for grouping in islice(guesses, _MOST_GUESSES):
        if (weight := _weight(rows, n, k, grouping, dtype)) is not None:
            yield weight


def _looks_learned(sample: Array) -> bool:
    """Masks, permutations and tables of positions lie on grids too. Other passes read those."""
    levels, counts = np.unique(sample, return_counts=True)
    is_mask = len(levels) < 2 or (len(levels) == 2 and levels[0] != -levels[1])
    if not np.isfinite(levels).all():
        return False
    distinct_rows = len(np.unique(np.diff(sample.astype(np.float64), axis=1), axis=0))
    return not is_mask and counts.max() <= 0.8 * sample.size and 2 * distinct_rows > len(sample)


def _weight(rows: Rows, n: int, k: int, grouping: Grouping, dtype: ir.DataType) -> Weight | None:
    codes = np.empty((n, k), np.uint8)
    first, scale = (np.empty((n, -(-k // grouping.size)), np.float32) for _ in range(2))
    for window in slabs(n, 4 * k):
        values = grouping.groups(np.asarray(rows(window), np.float32))
        if (grids := fit_grids(values, grouping.kind, EPSILON[dtype])) is None:
            return None
        count = window.stop - window.start
        step = _stored_step(grids, values, dtype) if grouping.kind.through_zero else grids.step
        window.of(codes)[...] = grids.codes.reshape(count, -1)[:, :k]
        window.of(first)[...] = grids.first.reshape(count, -1)
        window.of(scale)[...] = step.reshape(count, -1)
    last = group_extremes(codes, grouping.size)[1]
    bits = next(each for each in ALL_BITS if last.max() < 2**each)
    if grouping.kind.through_zero:
        _centre(codes, first, last, scale, bits, grouping.size)
    return Weight(codes, bits, grouping.size, scale, -first, order=grouping.order)


def _stored_step(grids: Grids, values: Array, dtype: ir.DataType) -> Array:
    """The number of the matrix's own type that gives its values bit for bit, where one is near."""
    own = dtype.numpy()
    levels = grids.codes + grids.first.astype(np.float32)[:, None]
    step = grids.step.astype(np.float32)
    open_, nearest = np.arange(len(step)), step.astype(own)
    for away in (0, 1, -1):
        tried = (nearest[open_].view(f"i{own.itemsize}") + away).view(own).astype(np.float32)
        with np.errstate(all="ignore"):
            same = ((levels[open_] * tried[:, None]).astype(own) == values[open_]).all(axis=1)
        step[open_[same]] = tried[same]
        open_ = open_[~same]
    return step


def _centre(codes: Array, first: Array, last: Array, scale: Array, bits: int, group: int) -> None:
    """In place: the default zero point for every group, if all can have it.

    A quantizer that maps each group's largest value to -8 has negative scales, and those are restored.
    """
    middle = 2 ** (bits - 1)
    flips = first + last == middle
    lowest = np.where(flips, -middle, first)
    if lowest.min() < -middle or (lowest + last).max() >= middle:
        return
    for window in slabs(*codes.shape):
        block, k = window.of(codes), codes.shape[1]
        flipped = per_column(window.of(last), group, k) - block
        block[...] = np.where(per_column(window.of(flips), group, k), flipped, block)
        block += per_column((window.of(lowest) + middle).astype(np.uint8), group, k)
    scale[flips] *= -1
    first[...] = -middle
