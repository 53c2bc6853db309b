"""What the original's outputs can show: how large they are, and whether they depend on the inputs at all."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

_MOST_SAMPLES = 1 << 16
# Entries that are masked out are this large at least, and this many times larger than all the others.
_SMALLEST_FILL, _FILL_GAP = 1000, 16
# The size is at most this many times the magnitude that nine in ten entries stay below.
_MOST_OVER_TYPICAL = 8


def output_size(expected: NDArray[Any], *, rounded: bool) -> float:
    """The largest magnitude, where neither masked entries nor a few outliers count.

    Either would excuse any error in the other entries. Outliers do count where activations are `rounded`,
    as they set the size of its steps. That run is never the only one.
    """
    flat = expected.ravel()
    limit = float(ir.DataType.from_numpy(expected.dtype).max) / 2
    magnitudes = np.abs(flat if flat.dtype.itemsize >= 4 else flat.astype(np.float32))
    magnitudes = magnitudes[(magnitudes > 0) & (magnitudes < limit)]
    if not magnitudes.size:
        return 0.0
    largest = magnitudes.max()
    while largest >= _SMALLEST_FILL:
        below = magnitudes[magnitudes < largest / 2]
        if not below.size or below.max() > largest / _FILL_GAP:
            break
        magnitudes, largest = below, below.max()
    if rounded:
        return float(largest)
    if magnitudes.size > _MOST_SAMPLES:
        magnitudes = magnitudes[np.random.default_rng(0).integers(0, magnitudes.size, _MOST_SAMPLES)]
    # A value that fills many places counts once.
    typical = np.quantile(np.unique(magnitudes), 0.9, method="nearest")
    return min(float(largest), _MOST_OVER_TYPICAL * float(typical))


def is_empty(output: object) -> bool:
    return isinstance(output, np.ndarray) and output.size == 0


def is_constant(runs: list[Any]) -> bool:
    """Whether one output held nothing but NaN, one value, or the same row, whatever the inputs."""
    if not all(isinstance(output, np.ndarray) and output.dtype.kind != "O" for output in runs):
        return False
    arrays = [np.atleast_1d(output) for output in runs if output.size]
    if not arrays:
        return True
    same_width = len(arrays) > 1 and len({array.shape[-1] for array in arrays}) == 1
    width, first, count = arrays[0].shape[-1] if same_width else 1, None, 0
    for array in arrays:
        rows = array.reshape(-1, width)
        rows = rows[(rows == rows).any(-1)]
        if len(rows):
            first, count = rows[0] if first is None else first, count + len(rows)
            if ((rows != first) & (rows == rows)).any():
                return False
    return count != 1  # a single number may well depend on the inputs


def has_nan(output: object) -> bool:
    return isinstance(output, np.ndarray) and bool((output != output).any())
