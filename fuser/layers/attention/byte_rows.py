"""The rows of an int8 cache in standard operators, as fuser/kernels/byte_rows.py defines them.

No standard operator reads a float's bits, so the scale's are computed.
"""

from math import log

import onnx_ir as ir

from fuser.graph.editing import Patch
from fuser.kernels.byte_rows import LARGEST_CODE, LEAST_SCALE, SCALE_BYTES, spreading
from fuser.operators.layer import FLOAT

INT8 = ir.DataType.INT8
_BIAS, _FRACTIONS, _INFINITY = 127, 128, 0x7F80  # of a bfloat16


def extra_places(dtype: ir.DataType | None) -> int:
    """By how much the last axis of a cache of this type is longer than a head."""
    return SCALE_BYTES * (dtype == INT8)


def retyped(patch: Patch, rows: ir.Value, source: ir.DataType | None, to: ir.DataType, size: int) -> ir.Value:
    """Keys or values as a cache of that type holds them. The head's `size` matters only for int8."""
    if source == to or INT8 not in (source, to):
        return patch.retype(rows, source, to)
    if to == INT8:
        return _encoded(patch, patch.retype(rows, source, FLOAT), size)
    return patch.retype(_decoded(patch, rows, size), FLOAT, to)


def _encoded(patch: Patch, rows: ir.Value, size: int) -> ir.Value:
    op, number = patch.op, patch.scalar
    spread = _spread(patch, rows, size)
    is_finite = op("Equal", patch.with_axes("ReduceSum", op("Sub", spread, spread), [3]), number(0))
    peak = patch.with_axes("ReduceMax", op("Abs", spread), [3])
    least = op("Max", op("Div", peak, number(LARGEST_CODE)), number(LEAST_SCALE))
    # Where the logarithm errs, beside a power of two, the fraction makes up for it.
    exponent = op("Floor", op("Div", op("Log", least), number(log(2))))
    fraction = op("Ceil", op("Mul", op("Div", least, op("Pow", number(2), exponent)), number(_FRACTIONS)))
    bits = op("Add", op("Mul", op("Add", exponent, number(_BIAS - 1)), number(_FRACTIONS)), fraction)
    bits = op("Where", is_finite, bits, number(_INFINITY))
    codes = op("Where", is_finite, op("Round", op("Div", spread, _scale(patch, bits))), number(0))
    high, low = _divided(patch, bits, 256)
    signed = op("Sub", _divided(patch, op("Add", low, number(128)), 256)[1], number(128))
    return patch.cast(op("Concat", codes, signed, high, axis=3), INT8)


def _decoded(patch: Patch, rows: ir.Value, size: int) -> ir.Value:
    codes, low, high = patch.split(patch.cast(rows, FLOAT), [size, 1, 1], 3)
    bits = patch.op("Add", patch.op("Mul", high, patch.scalar(256)), _divided(patch, low, 256)[1])
    return _spread(patch, patch.op("Mul", codes, _scale(patch, bits)), size)


def _spread(patch: Patch, rows: ir.Value, size: int) -> ir.Value:
    return patch.op("MatMul", rows, patch.constant("spreading", spreading(size)))


def _scale(patch: Patch, bits: ir.Value) -> ir.Value:
    exponent, fraction = _divided(patch, bits, _FRACTIONS)
    power = patch.op("Pow", patch.scalar(2), patch.op("Sub", exponent, patch.scalar(_BIAS)))
    mantissa = patch.op("Add", patch.op("Div", fraction, patch.scalar(_FRACTIONS)), patch.scalar(1))
    return patch.op("Mul", power, mantissa)


def _divided(patch: Patch, whole: ir.Value, by: int) -> tuple[ir.Value, ir.Value]:
    """As divmod."""
    times = patch.op("Floor", patch.op("Div", whole, patch.scalar(by)))
    return times, patch.op("Sub", whole, patch.op("Mul", times, patch.scalar(by)))
