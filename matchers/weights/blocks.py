"""Finds the groups along K on which scale, zero point and offset are all constant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import gcd

import numpy as np
from numpy.typing import NDArray

from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Window, compact

# A smaller group would more than double when padded to the smallest block that runtimes take.
SMALLEST_GROUP = 8

Rows = Callable[[Window], Array]


@dataclass(frozen=True, eq=False)
class Blocks:
    group: int
    order: NDArray[np.int64] | None
    """The columns sorted into their groups, where they are not in order already."""
    parameters: Sequence[Array]
    """Each [n, groups]."""


def find_blocks(parameters: Sequence[Rows], n: int, k: int) -> Blocks | None:
    """The largest groups, of one size but for the last. None if there are no such groups."""
    return _runs(parameters, n, k) or _scattered(parameters, n, k)


def _differ(a: Array, b: Array) -> Array:
    """By column. The bits are compared, so that a NaN equals itself."""
    return np.asarray((a.view(np.uint32) != b.view(np.uint32)).any(axis=0))


def _runs(parameters: Sequence[Rows], n: int, k: int) -> Blocks | None:
    group = 0  # gcd's neutral element: no boundary seen yet.
    found: list[list[tuple[int, Array]]] = [[] for _ in parameters]
    for window in slabs(n, k):
        for rows, pieces in zip(parameters, found, strict=True):
            values = rows(window)
            distinct = compact(values)
            boundaries = np.flatnonzero(_differ(distinct[:, 1:], distinct[:, :-1])) + 1
            group = gcd(group, *boundaries.tolist())
            if 0 < group < SMALLEST_GROUP:
                return None
            pieces.append((group or k, values[:, :: group or k].copy()))
    starts = np.arange(0, k, group or k)
    # An early slab may have seen fewer boundaries, and so kept one value for several groups.
    merged = [np.concatenate([piece[:, starts // step] for step, piece in pieces]) for pieces in found]
    return Blocks(group or k, None, merged)


def _scattered(parameters: Sequence[Rows], n: int, k: int) -> Blocks | None:
    """Columns that share their parameters out of order, as GPTQ's act-order leaves them."""
    leader = np.zeros(k, np.int64)  # The first column of each column's class.
    for window in slabs(n, k):
        for rows in parameters:
            values = rows(window)
            if _differ(values, values[:, leader]).any():
                # Adding 0 turns -0 into 0.
                keys = np.ascontiguousarray(
                    np.vstack([leader.astype(np.uint32), (values + 0).view(np.uint32)]).T
                )
                whole_keys = keys.view(f"V{keys.shape[1] * 4}").ravel()
                _, first, inverse = np.unique(whole_keys, return_index=True, return_inverse=True)
                if len(first) > k // SMALLEST_GROUP + 1:
                    return None
                leader = first[inverse]
    leaders, counts = np.unique(leader, return_counts=True)
    # At most one class may hold the short group, and it goes last.
    others = {
        last: gcd(*np.delete(counts, last).tolist()) for last in np.unique(counts, return_index=True)[1]
    }
    last = max(others, key=lambda index: (others[index] % 16 == 0, -counts[index]))
    group = others[last]
    if group < SMALLEST_GROUP:
        return None
    moved_last = (leader == leaders[last]) & bool(counts[last] % group)
    order = np.argsort(np.where(moved_last, k, leader), kind="stable")
    firsts = order[::group]
    return Blocks(
        group, order, [np.concatenate([rows(w)[:, firsts] for w in slabs(n, k)]) for rows in parameters]
    )
