"""Ways to say the same weight, from which the one that runs best is chosen.

No zero point is better than integer ones, and those are better than float ones. A group's codes and its zero
point can move up or down together. That centres narrow codes in a wider type, and often brings a zero point
such as GPTQ's 16 back into range. A codebook whose levels are multiples of one step can be integers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuser.formats import SPLIT_BITS, whole_bits
from matchers.lazy.evaluate import slabs
from matchers.lazy.expr import Array
from matchers.weights.weight import Floats, Weight, group_extremes, per_column

ROUNDED = "8-bit integers would round the levels of its codebook"
"""Why a codebook is multiplied exactly, whatever accuracy was asked for."""

# Steps between 0 and the largest level that are tried. More could never be written in 8 bits.
_MOST_STEPS = 255
_FIRST_ROWS = 16


class Grid(NamedTuple):
    """table = levels * step, but for float32's rounding."""

    levels: Floats
    step: float

    @property
    def span(self) -> float:
        return float(np.ptp(self.levels))


def coarsest_grid(table: Floats) -> Grid | None:
    wide = table.astype(np.float64)
    if not (wide % 1).any():
        return Grid(table, 1.0)
    steps = np.abs(wide).max() / np.arange(1, _MOST_STEPS + 1)
    levels = np.rint(wide / steps[:, None])
    fits = (np.abs(levels * steps[:, None] - wide) <= 2.0**-23 * np.abs(wide)).all(axis=1)
    return Grid(levels[fits][0].astype(np.float32), float(steps[fits][0])) if fits.any() else None


def stepped(weight: Weight, grid: Grid) -> Weight:
    """The step moves from the table into the scales."""
    with np.errstate(all="ignore"):
        scale, zero = weight.scale.astype(np.float64) * grid.step, weight.zero.astype(np.float64) / grid.step
        return replace(
            weight, table=grid.levels, scale=scale.astype(np.float32), zero=zero.astype(np.float32)
        )


def as_integers(weight: Weight) -> Weight:
    """Of a table of whole numbers."""
    assert weight.table is not None
    least = weight.table.min()
    places = (weight.table - least).astype(np.uint8)
    bits = 4 if places.max() < 16 else 8
    return replace(
        weight, codes=recoded(weight.codes, places), bits=bits, zero=weight.zero - least, table=None
    )


def recoded(codes: NDArray[np.uint8], places: NDArray[np.uint8]) -> NDArray[np.uint8]:
    result = np.empty_like(codes)
    for window in slabs(*codes.shape):
        window.of(result)[...] = np.take(places, window.of(codes))
    return result


@dataclass(frozen=True, eq=False)
class IntegerZeroPoints:
    """The weight as `(codes + shift - zero) * scale + residue`, all but the codes [n, groups]."""

    zero: NDArray[np.uint8]
    shift: NDArray[np.int16] | None
    residue: Floats | None

    def is_symmetric(self, bits: int) -> bool:
        return bool((self.zero == 2 ** (bits - 1)).all())


def without_flat_groups(weight: Weight) -> Weight:
    """A group with a zero scale and an offset is that offset throughout: a code of 1, times the offset."""
    if weight.offset is None or not (flat := (weight.scale == 0) & (weight.offset != 0)).any():
        return weight
    return replace(
        weight,
        codes=np.where(per_column(flat, weight.group, weight.k), np.uint8(1), weight.codes),
        scale=np.where(flat, weight.offset, weight.scale),
        zero=np.where(flat, np.float32(0), weight.zero),
        offset=np.where(flat, np.float32(0), weight.offset),
    )


def in_best_width(weight: Weight, widths: Sequence[int]) -> Weight:
    """In 3, 5 or 6 bits if the codes need just so many and `widths` has them. Else in a width of a byte."""
    if weight.bits in SPLIT_BITS:
        return weight if weight.bits in widths else replace(weight, bits=whole_bits(weight.bits))
    narrower = [bits for bits in SPLIT_BITS if bits in widths and bits < weight.bits]
    # The first rows rule nearly every weight out.
    low, high = group_extremes(weight.codes[:_FIRST_ROWS], weight.group)
    if _width(high - low) > max(narrower, default=-1):
        return weight
    low, high = (edge.astype(np.float32) for edge in group_extremes(weight.codes, weight.group))
    # Groups move on their own only as far as their zero points stay among the codes.
    zero = np.rint(weight.zero)
    moves = [(np.full_like(low, low.min()), high), (np.minimum(low, zero), np.maximum(high, zero))]
    floor, ceiling = min(moves, key=lambda edges: _width(edges[1] - edges[0]))
    if (bits := _width(ceiling - floor)) not in narrower:
        return weight
    if high.max() < 2**bits:
        return replace(weight, bits=bits)
    codes = np.empty_like(weight.codes)
    for window in slabs(weight.n, weight.k):
        shift = window.of(floor).astype(np.int16).astype(np.uint8)
        window.of(codes)[...] = window.of(weight.codes) - per_column(shift, weight.group, weight.k)
    return replace(weight, codes=codes, bits=bits, zero=weight.zero - floor)


def _width(spans: Array) -> int:
    return int(spans.max(initial=0)).bit_length()


def float_zero_points(weight: Weight) -> Floats:
    if weight.offset is None:
        return weight.zero
    with np.errstate(all="ignore"):
        merged = weight.zero - weight.offset.astype(np.float64) / weight.scale
        return np.where(weight.scale == 0, weight.zero, merged).astype(np.float32)


def integer_zero_points(
    weight: Weight, bits: int, epsilon: float, *, centred: bool = False
) -> IntegerZeroPoints:
    """The nearest zero points that `bits` can hold; with `centred`, the default one whatever it takes.

    An offset that is a whole number of steps but for a relative `epsilon` leaves no residue.
    """
    middle, top = 2 ** (bits - 1), 2**bits - 1
    wanted = np.where(weight.scale == 0, np.float32(middle), np.rint(float_zero_points(weight)))
    shift = np.zeros((1, 1), np.float32)
    least, most = wanted.min(), wanted.max()
    as_stored = bits == weight.bits and least >= 0 and most <= top and (least < most or least == middle)
    if not as_stored:
        low, high = (edge.astype(np.float32) for edge in group_extremes(weight.codes, weight.group))
        shift = np.clip(middle - wanted, -low, top - high)
        if (wanted + shift != middle).any():
            shift = np.clip(np.clip(wanted, 0, top) - wanted, -low, top - high)
    zero = np.full_like(wanted, middle) if centred else np.clip(wanted + shift, 0, top)
    residue = (zero - shift - weight.zero) * weight.scale
    negligible: Array | float = 0.0
    if weight.offset is not None:
        residue += weight.offset
        negligible = epsilon * np.abs(weight.offset)
    return IntegerZeroPoints(
        zero.astype(np.uint8),
        shift.astype(np.int16) if shift.any() else None,
        residue if (np.abs(residue) > negligible).any() else None,
    )


def codebook_zero_points(weight: Weight) -> IntegerZeroPoints:
    """No kernel subtracts from a codebook's levels, so a zero point or an offset is all residue."""
    residue = -weight.zero * weight.scale + (0 if weight.offset is None else weight.offset)
    return IntegerZeroPoints(np.full(residue.shape, 8, np.uint8), None, residue if residue.any() else None)
