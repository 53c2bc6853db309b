"""Ways to say the same codebook weight, from which each backend chooses the one that it runs best."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuser.weights.fitting.zero_points import IntegerZeroPoints
from matchers.lazy.evaluate import slabs
from matchers.weights.weight import Floats, Weight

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


def codebook_zero_points(weight: Weight) -> IntegerZeroPoints:
    """No kernel subtracts from a codebook's levels, so a zero point or an offset is all residue."""
    residue = -weight.zero * weight.scale + (0 if weight.offset is None else weight.offset)
    return IntegerZeroPoints(np.full(residue.shape, 8, np.uint8), None, residue if residue.any() else None)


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
