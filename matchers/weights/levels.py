"""Finds a weight's groups along K, and turns the levels that it takes into codes that count from 0.

Whole numbers of any type and range get the fewest bits. At most 16 levels of any spacing, as NF4's and
float4's are, get a codebook.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Window, compact
from matchers.weights.weight import Floats, group_extremes, per_column
from matchers.weights.widths import BITS, CODEBOOK_LEVELS

# Zero points are float32, which holds whole numbers exactly up to here.
_LARGEST = 2**24
# A smaller group would more than double when padded to the smallest block that runtimes take.
SMALLEST_GROUP = 8
Rows = Callable[[Window], Array]


class Levels(NamedTuple):
    """The values were `codes + base`."""

    codes: NDArray[np.uint8]
    bits: int
    base: Floats
    """[n, groups]"""


def is_whole(values: Array) -> bool:
    if values.dtype.kind in "iub":
        return True
    wide = values.astype(np.float64 if values.itemsize == 8 else np.float32, copy=False)
    return bool(np.isfinite(wide).all() and (np.rint(wide) == wide).all())


def find_levels(rows: Rows, n: int, k: int, group: int, least_bits: int) -> Levels | None:
    """None unless the values are whole, and each group spans at most 256 levels."""
    codes = np.empty((n, k), np.uint8)
    base = np.empty((n, -(-k // group)), np.float32)
    low, high = _LARGEST, -_LARGEST
    for window in slabs(n, k):
        values = rows(window)
        if not is_whole(values):
            return None
        if values.dtype.kind not in "iu":
            values = values.astype(np.float32, copy=False)
        least, most = int(values.min()), int(values.max())
        if max(-least, most) >= _LARGEST:
            return None
        low, high = min(low, least), max(high, most)
        if values.dtype.kind == "f":
            values = values.astype(np.int32)
        if most - least < 256:
            # Modulo 256, as every step on uint8 is.
            window.of(codes)[...] = values.astype(np.uint8, copy=False) - np.uint8(least % 256)
            window.of(base)[...] = least
            continue
        values = values.astype(np.int32)
        floor, ceiling = group_extremes(values, group)
        if (ceiling - floor).max() > 255:
            return None
        window.of(codes)[...] = values - per_column(floor, group, k)
        window.of(base)[...] = floor
    together = _width(high - low, least_bits)
    apart = _width_by_group(codes, group, least_bits, together or 16)
    bits = apart or together
    assert bits is not None
    for window in slabs(n, k):
        block = window.of(codes)
        if apart:
            # A zero point was folded into the values. Each group gets its own back.
            shift = group_extremes(block, group)[0]
            block -= per_column(shift, group, k)
            window.of(base)[...] += shift
        else:
            origin = _origin(low, high, bits)
            block += np.uint8(base[window.start, 0] - origin)
            window.of(base)[...] = origin
    return Levels(codes, bits, base)


def _width(span: int, least_bits: int) -> int | None:
    return next((bits for bits in BITS if bits >= least_bits and span < 2**bits), None)


def _width_by_group(codes: NDArray[np.uint8], group: int, least_bits: int, to_beat: int) -> int | None:
    """The width that the widest group needs, if that is under `to_beat`. Groups rarely show 2-bit codes."""
    bits = max(least_bits, 4)
    for window in slabs(*codes.shape):
        if bits >= to_beat:
            break
        floor, ceiling = group_extremes(window.of(codes), group)
        bits = _width(int((ceiling - floor).max()), bits) or to_beat
    return bits if bits < to_beat else None


def _origin(low: int, high: int, bits: int) -> int:
    """The value of code 0: as in the unsigned or the signed type if one fits, so codes stay as stored."""
    return next(
        origin for origin in (0, -(2 ** (bits - 1)), low) if origin <= low and high - origin < 2**bits
    )


class Codebook(NamedTuple):
    """The values were `table[codes]`."""

    codes: NDArray[np.uint8]
    table: Floats


def find_codebook(rows: Rows, n: int, k: int) -> Codebook | None:
    """None unless the values are finite, and few enough. The table is sorted, and ends in repeats."""
    codes, levels = np.empty((n, k), np.uint8), np.empty(0, np.float32)
    for window in slabs(n, k):
        # Adding 0 turns -0 into 0.
        values = rows(window).astype(np.float32, copy=False) + np.float32(0)
        while not (found := _places(values, levels)).all():
            levels = np.append(levels, np.unique(values[found == 0][: 1 << 12]))
            if len(levels) > CODEBOOK_LEVELS or not np.isfinite(levels).all():
                return None
        window.of(codes)[...] = found - np.uint8(1)
    ranks = np.argsort(np.argsort(levels)).astype(np.uint8)
    for window in slabs(n, k):
        window.of(codes)[...] = np.take(ranks, window.of(codes))
    return Codebook(codes, np.pad(np.sort(levels), (0, CODEBOOK_LEVELS - len(levels)), "edge"))


def _places(values: Floats, levels: Floats) -> NDArray[np.uint8]:
    """From 1, and 0 for no level. numpy compares with each level several times as fast as it searches."""
    places = np.zeros(values.shape, np.uint8)
    for place, level in enumerate(levels, 1):
        places += (values == level).view(np.uint8) * np.uint8(place)
    return places


@dataclass(frozen=True, eq=False)
class Blocks:
    group: int
    order: NDArray[np.int64] | None
    """The columns sorted into their groups, where they are not in order already."""
    parameters: Sequence[Array]
    """Each [n, groups]."""


def find_blocks(parameters: Sequence[Rows], n: int, k: int) -> Blocks | None:
    """The largest groups on which all parameters are constant, of one size but for the last, if any."""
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
