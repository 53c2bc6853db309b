"""DequantizeLinear and QuantizeLinear, spelled out as the arithmetic they stand for."""

import numpy as np
import onnx_ir as ir

from matchers.graph.refusals import Refusal
from matchers.lazy.elementwise import FLOAT, apply, cast, computed_as, integer_range
from matchers.lazy.evaluate import HALF_TYPES
from matchers.lazy.expr import Array, Expr, Map, Reshape, Take, Window, known
from matchers.lazy.layout import Call, repeat


def _spread(call: Call, index: int) -> Expr | None:
    """The scale or the zero point in float32, broadcastable against the data."""
    operand = call.operand(index)
    if operand is None:
        return None
    operand, shape = cast(operand, FLOAT), call.data.shape
    if operand.size == 1:
        return Reshape(operand, ())
    axis, block = call.axis(1), call.node.attributes.get_int("block_size", 0)
    if not block:
        return Reshape(operand, (shape[axis], *[1] * (len(shape) - axis - 1)))
    if operand.shape != Window(axis, 0, -(-shape[axis] // block)).shape(shape):
        raise ValueError(f"shape {list(operand.shape)} does not fit {list(shape)} in blocks of {block}")
    return Take(repeat(operand, axis, min(block, shape[axis])), axis, range(shape[axis]))


def _integers_only(dtype: ir.DataType, node: ir.Node) -> None:
    if not dtype.is_integer():
        raise Refusal(
            "float-codes", node, f"its codes are {dtype.name.lower()}, whose levels are not evenly spaced"
        )


def dequantize(call: Call) -> Expr:
    stored_scale, scale, zero = call.operand(1), _spread(call, 1), _spread(call, 2)
    if stored_scale is None or scale is None:
        raise ValueError("it has no scale")
    levels = cast(call.data, FLOAT)
    dtype = ir.DataType(call.node.attributes.get_int("output_dtype", 0) or stored_scale.dtype)
    return apply("Mul", levels if zero is None else apply("Sub", levels, zero), scale, dtype=dtype)


def _division_type(call: Call, opset: int) -> ir.DataType:
    """From opset 23 it is the scale's, unless `precision` names another. Before, runtimes use float32."""
    scale = call.operand(1)
    if scale is None:
        raise ValueError("it has no scale")
    if opset < 23:
        return FLOAT
    dtype = ir.DataType(call.node.attributes.get_int("precision", 0) or scale.dtype)
    if dtype != FLOAT and not (dtype in HALF_TYPES and dtype == scale.dtype == call.data.dtype):
        raise ValueError(f"runtimes disagree on how its operands are rounded to {dtype.name.lower()}")
    return dtype


def quantize(call: Call, opset: int) -> Expr:
    stored_zero, scale = call.operand(2), _spread(call, 1)
    named = call.node.attributes.get_int("output_dtype", 0)
    dtype = stored_zero.dtype if stored_zero else ir.DataType(named or ir.DataType.UINT8)
    _integers_only(dtype, call.node)
    (low, high), division = integer_range(dtype), _division_type(call, opset).numpy()

    def codes(x: Array, step: Array, zero: Array) -> Array:
        quotient = (x / step).astype(division, copy=False).astype(np.float32, copy=False)
        return np.asarray(np.clip(np.rint(quotient) + zero, low, high).astype(computed_as(dtype)))

    assert scale is not None
    zero = _spread(call, 2) or known(np.zeros((), np.float32))
    return Map("QuantizeLinear", codes, [cast(call.data, FLOAT), scale, zero], dtype)
