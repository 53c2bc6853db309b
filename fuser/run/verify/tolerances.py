"""How far apart two honest forms of a model may be, from their type and accuracy mode."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from fuser.errors import FuserError
from fuser.formats import DOMAIN, INT8_LEVEL
from fuser.results.runs import Tolerance
from fuser.run.measured import MeasuredModel
from matchers.graph.ops import CASTS, REARRANGES

# Each is a share of an output's size. docs/reference/verify.md has the errors of real models.
_BY_MODE = {"exact": 0.0, "int16": 1e-2, "int8": 0.5}  # from the finest to the coarsest
_BY_TYPE = {ir.DataType.FLOAT: 2e-4, ir.DataType.FLOAT16: 2e-2, ir.DataType.BFLOAT16: 0.16}
# Now and then a token tips a trained network into another regime, and rounding changes its whole row.
SPARE_ROWS = 1 / 8


def sums_products(op_type: str) -> bool:
    return any(word in op_type for word in ("MatMul", "Gemm", "Einsum", "Conv", "Attention"))


def choose_tolerance(dtype: ir.DataType, accuracy: str, rtol: float | None, atol: float | None) -> Tolerance:
    default = max(_BY_TYPE[dtype], _BY_MODE[accuracy])
    spare = SPARE_ROWS if accuracy != "exact" and rtol is None and atol is None else 0.0
    return Tolerance(default if rtol is None else rtol, atol or 0.0, accuracy, dtype.numpy().name, spare)


def check_limits(rtol: float | None, atol: float | None) -> None:
    for name, limit in (("rtol", rtol), ("atol", atol)):
        if limit is not None and not 0 <= limit < math.inf:
            raise FuserError(f"{name} must be a finite number, zero or more, not {limit}")


def coarsest_type(measured: MeasuredModel, others: Iterable[ir.DataType | None] = ()) -> ir.DataType:
    """The narrowest float that the model multiplies in or returns, or that is among `others`."""
    graph = measured.model.graph
    products = [node.outputs[0] for node in graph.all_nodes() if sums_products(node.op_type)]
    used = {measured.shapes.fact(value).dtype or value.dtype for value in (*graph.outputs, *products)}
    used.update(others)
    return max(
        (dtype for dtype in _BY_TYPE if dtype in used), key=_BY_TYPE.__getitem__, default=ir.DataType.FLOAT
    )


def coarsest_accuracy(original: ir.Model, deployed: ir.Model | None = None) -> str:
    """Of both: two int8 runs drift apart by their whole rounding once one activation rounds otherwise."""
    optimized = list(deployed.graph.all_nodes()) if deployed else []
    modes = {_accuracy(node) for node in (*original.graph.all_nodes(), *optimized)}
    if any(map(_fused_at_load, optimized)):
        modes.add("int8")
    return next((mode for mode in reversed(_BY_MODE) if mode in modes), "exact")


def _accuracy(node: ir.Node) -> str:
    if node.op_type == "MatMulNBits" and node.attributes.get_int("accuracy_level") == INT8_LEVEL:
        return "int8"
    return node.attributes.get_string("accuracy", "exact") if node.domain == DOMAIN else "exact"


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
