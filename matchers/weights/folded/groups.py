"""Guesses, from a few rows of a matrix, which of its columns share a grid."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from matchers.lazy.expr import Array
from matchers.weights.blocks import SMALLEST_GROUP
from matchers.weights.folded.grids import GridKind, fit_grids

# Rows that are looked at for groups in order, and for scattered ones.
FEW_ROWS, MANY_ROWS = 16, 128
# Two columns of one group have the same 4-bit code in about a tenth of the rows. Two others of 16-bit floats
# are equal in about one row of 300.
_COINCIDING = 1 / 32
# By the bits. Fewer values could lie on one of so many grids by chance.
_SMALLEST = {4: SMALLEST_GROUP, 8: 2 * SMALLEST_GROUP}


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
