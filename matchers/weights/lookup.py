"""Lookup tables: one whose entries are evenly spaced is a scale and a zero point in disguise."""

from typing import NamedTuple

import numpy as np

from matchers.lazy.expr import Array


class Grid(NamedTuple):
    """table = (levels - zero) * step"""

    levels: Array
    zero: float
    step: float


def even_levels(table: Array) -> Grid | None:
    """None for a codebook, and for a table of whole numbers, whose entries are codes as they stand."""
    if table.dtype.kind in "iubOSU":
        return None
    entries = table.astype(np.float64)
    distinct = np.unique(entries)
    if len(distinct) < 2 or not np.isfinite(distinct).all():
        return None
    span = distinct[-1] - distinct[0]
    count = np.rint(span / np.diff(distinct).min())
    if count > 255 or (count == span and not (distinct % 1).any()):
        return None
    step = span / count
    levels = np.rint((entries - distinct[0]) / step)
    # Loose on purpose: the proof has the last word.
    if np.abs(levels * step + distinct[0] - entries).max() > 0.02 * step:
        return None
    zero = -distinct[0] / step
    return Grid(levels.astype(np.uint8), round(zero) if abs(zero - round(zero)) < 0.01 else zero, step)
