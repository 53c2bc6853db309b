"""How far one array is from the array it should equal."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.results.verification import Comparison, Tolerance, worst


def compare(name: str, expected: Any, actual: Any, tolerance: Tolerance) -> Comparison:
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
    return _compare_floats(name, np.atleast_1d(expected), np.atleast_1d(actual), tolerance)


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
    name: str, expected: NDArray[Any], actual: NDArray[Any], tolerance: Tolerance
) -> Comparison:
    want, got = expected.astype(np.float64), actual.astype(np.float64)
    if np.isnan(want).any():
        return Comparison(name, problem="holds NaN in the original, so these inputs prove nothing")
    if np.isnan(got).any():
        return Comparison(name, problem="holds NaN")
    finite = np.isfinite(want) & np.isfinite(got)
    if not np.array_equal(want[~finite], got[~finite]):
        return Comparison(name, problem="is infinite in other places than the original")

    error, magnitude = np.abs(got[finite] - want[finite]), np.abs(want[finite])
    # Entries masked with the type's lowest number are judged by themselves, or they would excuse any error.
    masked = magnitude >= float(ir.DataType.from_numpy(expected.dtype).max) / 2
    scale = np.maximum(magnitude, magnitude[~masked].max(initial=0.0))
    largest = float(error.max(initial=0.0))
    with np.errstate(divide="ignore"):
        relative = float((error[error > 0] / scale[error > 0]).max(initial=0.0))
    top1 = float(np.mean(want.argmax(-1) == got.argmax(-1))) if "logits" in name and want.size else None
    problem = None
    beyond = np.zeros_like(finite)
    beyond[finite] = error > tolerance.atol + tolerance.rtol * scale
    if beyond.any(-1).sum() > tolerance.spare_rows * math.prod(beyond.shape[:-1]):
        share = f", {relative:.2g} of its largest value" if math.isfinite(relative) else ""
        problem = f"is off by {largest:.3g}{share}"
    return Comparison(name, largest, relative if math.isfinite(relative) else None, top1, problem)
