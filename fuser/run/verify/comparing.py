"""How far an output is from the original's, how far it may be, and whether it can show anything."""

import math
from collections.abc import Collection, Container, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.formats import DOMAIN, INT8_LEVEL
from fuser.layers.experts.stock.reading import always_rounds
from fuser.results.runs import Comparison, Distance, Tolerance, worst
from fuser.run.measured import MeasuredModel
from matchers.graph.ops import CASTS, REARRANGES
from matchers.weights.row_products import match_row_product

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
    expected, actual = np.atleast_1d(expected, actual)
    wide = np.float64 if expected.dtype.itemsize > 4 else np.float32
    want, got = expected.astype(wide, copy=False), actual.astype(wide, copy=False)
    top1 = float(np.mean(want.argmax(-1) == got.argmax(-1))) if is_logits and want.size else None
    # Where the original gives NaN, as at a position that sees no key, it promises nothing.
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


def distance(name: str, runs: list[tuple[NDArray[Any], NDArray[Any]]], *, is_logits: bool) -> Distance | None:
    """In the measures of quantizers, over the rows in which the original promises something."""
    figures = []
    for run in runs:
        # A hidden entry counts as very unlikely.
        want, got = (np.maximum(x.reshape(-1, x.shape[-1]), -1e30, dtype=np.float64) for x in run)
        kept = np.isfinite(want).all(axis=1)
        want, got = want[kept], got[kept]
        if is_logits:
            shifted = (x - x.max(axis=1, keepdims=True) for x in (want, got))
            p, q = (x - np.log(np.exp(x).sum(axis=1, keepdims=True)) for x in shifted)
            figures.append([(np.exp(p) * (p - q)).sum(axis=1), want.argmax(axis=1) == got.argmax(axis=1)])
        else:
            lengths = np.linalg.norm(want, axis=1) * np.linalg.norm(got, axis=1)
            figures.append([(want * got).sum(axis=1)[lengths != 0] / lengths[lengths != 0]])
    if not (by_row := np.concatenate(figures, axis=1)).size:
        return None
    means = by_row.mean(axis=1).tolist()
    return Distance(name, *means) if is_logits else Distance(name, cosine=means[0])


# Each is a share of an output's size. docs/reference/verify.md has the errors of real models.
_BY_MODE = {"exact": 0.0, "int16": 1e-2, "int8": 0.5}  # from the finest to the coarsest
_BY_TYPE = {ir.DataType.FLOAT: 2e-4, ir.DataType.FLOAT16: 2e-2, ir.DataType.BFLOAT16: 0.16}
_OF_INT8_CACHE = 0.16
# Now and then a token tips a trained network into another regime, and rounding changes its whole row.
SPARE_ROWS = 1 / 8


def sums_products(op_type: str) -> bool:
    return any(word in op_type for word in ("MatMul", "Gemm", "Einsum", "Conv", "Attention"))


def choose_tolerance(dtype: ir.DataType, accuracy: str, rtol: float | None, atol: float | None) -> Tolerance:
    default = max(_BY_TYPE.get(dtype, _OF_INT8_CACHE), _BY_MODE[accuracy])
    spare = SPARE_ROWS if accuracy != "exact" and rtol is None and atol is None else 0.0
    return Tolerance(default if rtol is None else rtol, atol or 0.0, accuracy, dtype.numpy().name, spare)


def coarsest_type(measured: MeasuredModel, others: Collection[ir.DataType | None] = ()) -> ir.DataType:
    """The narrowest float that the model multiplies in or returns, or that is among `others`.

    Those are the types of caches, which can also be int8.
    """
    if ir.DataType.INT8 in others:
        return ir.DataType.INT8
    graph = measured.model.graph
    products = [node.outputs[0] for node in graph.all_nodes() if sums_products(node.op_type)]
    used = {*map(measured.dtype, (*graph.outputs, *products)), *others}
    return max(
        (dtype for dtype in _BY_TYPE if dtype in used), key=_BY_TYPE.__getitem__, default=ir.DataType.FLOAT
    )


def coarsest_accuracy(original: ir.Model, deployed: ir.Model | None = None) -> str:
    """Of both: two int8 runs drift apart by their whole rounding once one activation rounds otherwise."""
    optimized = list(deployed.graph.all_nodes()) if deployed else []
    modes = {_accuracy(node) for node in (*original.graph.all_nodes(), *optimized)}
    if any(map(_fused_at_load, optimized)):
        modes.add("int8")
    return coarsest_mode(modes)


def coarsest_mode(modes: Container[str]) -> str:
    return next((mode for mode in reversed(_BY_MODE) if mode in modes), "exact")


def _accuracy(node: ir.Node) -> str:
    if node.domain == DOMAIN:
        return coarsest_mode([x.value for name, x in node.attributes.items() if name.endswith("accuracy")])
    has_level = node.op_type in ("MatMulNBits", "QMoE")
    rounds = has_level and node.attributes.get_int("accuracy_level") == INT8_LEVEL
    return "int8" if rounds or has_no_exact_mode(node) else "exact"


def has_no_exact_mode(node: ir.Node) -> bool:
    """Whether it rounds its activations, whatever its attributes say."""
    return always_rounds(node) or match_row_product(node) is not None


def _fused_at_load(node: ir.Node) -> bool:
    """Whether onnxruntime may turn this DequantizeLinear and its product into an int8 MatMulNBits."""
    if node.op_type != "DequantizeLinear":
        return False
    sources = [node]
    for source in sources:
        sources += [
            use for use, slot in source.outputs[0].uses() if use.op_type in REARRANGES | CASTS and not slot
        ]
    uses = (use for source in sources for use in source.outputs[0].uses())
    return any(reader.op_type in ("MatMul", "Gemm") and slot == 1 for reader, slot in uses)
