"""From a float matrix back to the codes, scales and zero points that it was folded from."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import onnx_ir as ir

from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array, Window
from matchers.weights.blocks import SMALLEST_GROUP, Rows
from matchers.weights.folded.grids import Grids, fit_grids
from matchers.weights.folded.groups import MANY_ROWS, Grouping, groupings
from matchers.weights.weight import EPSILON, Weight, group_extremes, per_column

# Fewer rows or elements than these could lie on a grid by chance.
_FEWEST_ROWS, _FEWEST_ELEMENTS = 4, 256
# Each wrong guess may cost a pass over the matrix.
_MOST_GUESSES = 6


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
    bits = 2 if last.max() < 4 else grouping.kind.bits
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
