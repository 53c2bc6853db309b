"""Says the same codebook weight in the terms that a target takes.

evenly spaced integers   where the levels are whole multiples of one step, as float4's are
a tiled codebook         on our own kernels; of whole levels where it can be, for the integer modes
MatMulBnb4's codebook    where that operator is fast, or the weight could not run at all otherwise
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuser.formats.bnb4 import CODEBOOKS
from fuser.formats.tiled import LARGEST_LEVEL, has_integer_modes
from fuser.targets import Form, Profile
from fuser.weights.fitting.zeros import IntegerZeros
from matchers.graph.refusals import Refusal
from matchers.lazy.evaluate import slabs
from matchers.weights.weight import Floats, Match, Weight

ROUNDED = "8-bit integers would round the levels of its codebook"
"""Why a codebook is multiplied exactly, whatever accuracy was asked for."""

# Steps between 0 and the largest level that are tried. More could never be written in 8 bits.
_MOST_STEPS = 255


class Grid(NamedTuple):
    """table = levels * step, but for float32's rounding."""

    levels: Floats
    step: float

    @property
    def span(self) -> float:
        return float(np.ptp(self.levels))


def respelled(match: Match, wanted: Form, profile: Profile) -> Weight:
    """Raises a Refusal if the target has no way to hold the levels."""
    weight = match.weight
    assert weight.table is not None
    grid = _grid(weight.table)
    if grid and grid.span < (16 if profile.tiled else 256):
        return _as_integers(_stepped(weight, grid))
    if profile.tiled:
        # A step that is no power of two rounds the scales, which only an integer mode is worth.
        worth_it = grid and (wanted.accuracy != "exact" or math.frexp(grid.step)[0] == 0.5)
        return (
            _stepped(weight, grid) if grid and worth_it and has_integer_modes(grid.levels) else _tame(weight)
        )
    book = next((book for book in CODEBOOKS if np.isin(weight.table, book).all()), None)
    has_bnb4 = book and wanted.op == "matmul" and profile.operator("MatMulBnb4", "float32")
    if book and has_bnb4 and (match.stranded or has_fast_bnb4(profile, "float32")):
        places = np.array([book.index(level) for level in weight.table], np.uint8)
        return replace(weight, codes=_recoded(weight.codes, places), table=np.array(book, np.float32))
    kernel = (
        f"{profile.name}'s MatMulBnb4 expands the weight on every run"
        if has_bnb4
        else f"{profile.name} is not known to have an operator for them"
    )
    remedy = "; `unfuse` writes it in standard operators" * match.stranded
    message = f"8-bit integers cannot hold its codebook's levels, and {kernel}{remedy}"
    raise Refusal("codebook", match.table_at, message)


def has_fast_bnb4(profile: Profile, dtype: str) -> bool:
    """Whether the target's MatMulBnb4 beats a MatMul with the same weight in floats."""
    support = profile.operator("MatMulBnb4", dtype)
    return support is not None and support.cost < 1


def zeros_of(weight: Weight) -> IntegerZeros:
    """No kernel subtracts from a codebook's levels, so a zero point or an offset is all residue."""
    residue = -weight.zero * weight.scale + (0 if weight.offset is None else weight.offset)
    return IntegerZeros(np.full(residue.shape, 8, np.uint8), None, residue if residue.any() else None)


def _grid(table: Floats) -> Grid | None:
    """The coarsest."""
    wide = table.astype(np.float64)
    if not (wide % 1).any():
        return Grid(table, 1.0)
    steps = np.abs(wide).max() / np.arange(1, _MOST_STEPS + 1)
    levels = np.rint(wide / steps[:, None])
    fits = (np.abs(levels * steps[:, None] - wide) <= 2.0**-23 * np.abs(wide)).all(axis=1)
    return Grid(levels[fits][0].astype(np.float32), float(steps[fits][0])) if fits.any() else None


def _stepped(weight: Weight, grid: Grid) -> Weight:
    """The step moves from the table into the scales."""
    with np.errstate(all="ignore"):
        scale, zero = weight.scale.astype(np.float64) * grid.step, weight.zero.astype(np.float64) / grid.step
        return replace(
            weight, table=grid.levels, scale=scale.astype(np.float32), zero=zero.astype(np.float32)
        )


def _tame(weight: Weight) -> Weight:
    """Levels far from 1 would overflow or underflow in sums that are scaled only afterwards."""
    assert weight.table is not None
    largest = float(np.abs(weight.table).max())
    if 1 / LARGEST_LEVEL <= largest <= LARGEST_LEVEL:
        return weight
    step = 2.0 ** math.frexp(largest)[1]
    return _stepped(weight, Grid((weight.table.astype(np.float64) / step).astype(np.float32), step))


def _as_integers(weight: Weight) -> Weight:
    """Of a table of whole numbers."""
    assert weight.table is not None
    least = weight.table.min()
    places = (weight.table - least).astype(np.uint8)
    bits = 4 if places.max() < 16 else 8
    return replace(
        weight, codes=_recoded(weight.codes, places), bits=bits, zero=weight.zero - least, table=None
    )


def _recoded(codes: NDArray[np.uint8], places: NDArray[np.uint8]) -> NDArray[np.uint8]:
    result = np.empty_like(codes)
    for window in slabs(*codes.shape):
        window.of(result)[...] = np.take(places, window.of(codes))
    return result
