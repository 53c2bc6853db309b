"""How far one array is from the array it should equal, and whether that one can show anything."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.results.runs import Comparison, Tolerance, worst

_MOST_SAMPLES = 1 << 16
# Entries that are masked out are this large at least, and this many times larger than all the others.
_SMALLEST_FILL, _FILL_GAP = 1000, 16
# The size is at most this many times the magnitude that nine in ten entries stay below.
_MOST_OVER_TYPICAL = 8


def compare(
    name: str, expected: Any, actual: Any, tolerance: Tolerance, *, is_logits: bool = False
) -> Comparison:
    if actual is None and expected is not None:
        return Comparison(name, problem="is missing")
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return _compare_containers(name, expected, actual, tolerance)
    if actual.shape != expected.shape:
        return Comparison(name, problem=f"has the shape {list(actual.shape)}, not {list(expected.shape)}")
    if actual.dtype != expected.dtype:
        return Comparison(name, problem=f"is {actual.dtype}, not {expected.dtype}")
    if expected.dtype.kind in "biuO":
        wrong = np.count_nonzero(expected != actual)
        problem = f"differs in {wrong} of {expected.size} values" if wrong else None
        return Comparison(name, problem=problem) if wrong else Comparison(name, 0.0, 0.0)
    return _compare_floats(
        name, np.atleast_1d(expected), np.atleast_1d(actual), tolerance, is_logits=is_logits
    )


def _compare_containers(name: str, expected: Any, actual: Any, tolerance: Tolerance) -> Comparison:
    """Sequences, maps and optionals, as onnxruntime returns them."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        return compare(
            name, np.array([*expected.values()]), np.array([*map(actual.get, expected)]), tolerance
        )
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        parts = [compare(name, *pair, tolerance) for pair in zip(expected, actual, strict=True)]
        return worst([Comparison(name, 0.0, 0.0), *parts])
    return Comparison(name, problem=None if expected is actual is None else "has another structure")


def _compare_floats(
    name: str, expected: NDArray[Any], actual: NDArray[Any], tolerance: Tolerance, *, is_logits: bool
) -> Comparison:
    """Where the original gives NaN, as at a position that sees no key, it promises nothing."""
    wide = np.float64 if expected.dtype.itemsize > 4 else np.float32
    want, got = expected.astype(wide, copy=False), actual.astype(wide, copy=False)
    top1 = float(np.mean(want.argmax(-1) == got.argmax(-1))) if is_logits and want.size else None
    differs = (want != got) & ~np.isnan(want)
    if not differs.any():
        return Comparison(name, 0.0, 0.0, top1)
    wanted, found = want[differs].astype(np.float64), got[differs].astype(np.float64)
    if np.isnan(found).any():
        return Comparison(name, problem="holds NaN")
    if np.isinf(wanted).any() or np.isinf(found).any():
        return Comparison(name, problem="is infinite in other places than the original")

    error = np.abs(found - wanted)
    scale = np.maximum(np.abs(wanted), _output_size(expected, rounded=tolerance.accuracy != "exact"))
    with np.errstate(divide="ignore"):
        largest, relative = float(error.max()), float((error / scale).max())
    problem = None
    beyond = np.zeros_like(differs)
    beyond[differs] = error > tolerance.atol + tolerance.rtol * scale
    if beyond.any(-1).sum() > tolerance.spare_rows * math.prod(beyond.shape[:-1]):
        share = f", {relative:.2g} of its size" if math.isfinite(relative) else ""
        problem = f"is off by {largest:.3g}{share}"
    return Comparison(name, largest, relative if math.isfinite(relative) else None, top1, problem)


def all_pass(comparisons: Iterable[Comparison]) -> bool:
    return all(each.passed for each in comparisons)


def _output_size(expected: NDArray[Any], *, rounded: bool) -> float:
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
