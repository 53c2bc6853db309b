"""How far one array is from the array it should equal."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser.results.verification import Comparison, Tolerance, worst
from fuser.run.verify.evidence import output_size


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
    """Where the original gives NaN, as at a position that sees no key, it promises nothing."""
    wide = np.float64 if expected.dtype.itemsize > 4 else np.float32
    want, got = expected.astype(wide, copy=False), actual.astype(wide, copy=False)
    top1 = float(np.mean(want.argmax(-1) == got.argmax(-1))) if "logits" in name and want.size else None
    differs = (want != got) & ~np.isnan(want)
    if not differs.any():
        return Comparison(name, 0.0, 0.0, top1)
    wanted, found = want[differs].astype(np.float64), got[differs].astype(np.float64)
    if np.isnan(found).any():
        return Comparison(name, problem="holds NaN")
    if np.isinf(wanted).any() or np.isinf(found).any():
        return Comparison(name, problem="is infinite in other places than the original")

    error = np.abs(found - wanted)
    scale = np.maximum(np.abs(wanted), output_size(expected, rounded=tolerance.accuracy != "exact"))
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
