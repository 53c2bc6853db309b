"""Zero points: none is better than integer ones, and those are better than float ones.

A group's codes and its zero point can move up or down together without changing the weight. That
centres narrow codes in a wider type, and often brings a zero point such as GPTQ's 16 back into range.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from matchers.lazy.expr import Array
from matchers.weights.weight import Floats, Weight, group_extremes, per_column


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
