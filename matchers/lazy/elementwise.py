"""Elementwise operators with ONNX's semantics: integers wrap around, and their Div truncates."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import COMPARISONS, NUMPY
from matchers.lazy.expr import Array, Expr, Map

FLOAT = ir.DataType.FLOAT
FLOAT_TYPES = frozenset({FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE})


def integer_range(dtype: ir.DataType) -> tuple[int, int]:
    low = -(2 ** (dtype.bitwidth - 1)) if dtype.is_signed() else 0
    return low, low + 2**dtype.bitwidth - 1


def computed_as(dtype: ir.DataType) -> np.dtype[np.generic]:
    if dtype.is_integer() and dtype.bitwidth < 8:
        return np.dtype(np.int8 if dtype.is_signed() else np.uint8)
    return dtype.numpy()


def _widened(array: Array) -> Array:
    """16-bit floats as float32. The evaluator rounds the result."""
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def _divisor(b: Array) -> Array:
    if b.dtype.kind in "iu" and not b.all():
        raise ZeroDivisionError("an integer is divided by zero")
    return b


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind not in "iu":
        return np.asarray(a / b)
    quotient = a // _divisor(b)
    return np.asarray(quotient if a.dtype.kind == "u" else quotient + ((quotient < 0) & (quotient * b != a)))


def _modulo(a: Array, b: Array, *, fmod: bool) -> Array:
    if fmod and a.dtype.kind != "u":
        return np.asarray(np.fmod(a, _divisor(b)))
    # numpy vectorizes integer division by a scalar, and not the remainder.
    return np.asarray(a - a // _divisor(b) * b if a.dtype.kind in "iu" else np.mod(a, b))


def _shift(a: Array, b: Array, *, left: bool) -> Array:
    if ((b < 0) | (b >= 8 * a.itemsize)).any():
        raise ValueError("a shift by the word's width or more differs between runtimes")
    return np.asarray(a << b if left else a >> b)


def _power(a: Array, b: Array) -> Array:
    return np.asarray(np.power(a.astype(np.float64), b.astype(np.float64))).astype(a.dtype)


# Any other operator goes to onnx's reference implementation.
_FUNCTIONS = {op: NUMPY[op] for op in NUMPY.keys() - {"Exp", "Log", "Tanh", "IsNaN", "IsInf"}}
_FUNCTIONS |= {"Div": _divide, "Pow": _power}


def apply(op: str, *operands: Expr, dtype: ir.DataType | None = None) -> Map:
    return _map(op, _FUNCTIONS[op], operands, dtype or operands[0].dtype)


def _map(op: str, function: Callable[..., Array], operands: Sequence[Expr], dtype: ir.DataType) -> Map:
    return Map(op, lambda *args: np.asarray(function(*map(_widened, args))), operands, dtype)


def cast(data: Expr, to: ir.DataType) -> Expr:
    if data.dtype == to:
        return data
    if not (to.is_integer() or to in FLOAT_TYPES or to == ir.DataType.BOOL):
        raise TypeError(f"a Cast to {to.name.lower()} is not supported")
    if not (data.dtype.is_integer() or data.dtype.is_floating_point() or data.dtype == ir.DataType.BOOL):
        raise TypeError(f"a Cast from {data.dtype.name.lower()} is not supported")
    return Map("Cast", partial(_convert, source=data.dtype, to=to), [data], to)


def _convert(array: Array, *, source: ir.DataType, to: ir.DataType) -> Array:
    # Float arithmetic that was carried in float32 is rounded at a Cast, as every runtime must.
    if source in FLOAT_TYPES:
        array = array.astype(source.numpy(), copy=False)
    if to.is_integer() and array.size and (source.is_floating_point() or to.bitwidth < 8):
        low, high = integer_range(to)
        wide = array.astype(np.float64)
        if not (low - 1 < wide.min() and wide.max() < high + 1) or (to.bitwidth < 8 and (wide % 1).any()):
            raise ValueError(f"runtimes disagree on a Cast of these values to {to.name.lower()}")
    return array.astype(computed_as(to))


def lower(node: ir.Node, operands: Sequence[Expr | None]) -> Expr | None:
    """The node as a Map, or None if it is not one of the operators written here."""
    op, attrs = node.op_type, node.attributes
    given = [expr for expr in operands if expr is not None]
    if op == "Cast":
        return cast(given[0], ir.DataType(attrs["to"].as_int()))
    if op == "Clip" and not attrs:
        bounds = [(name, bound) for name, bound in zip(("Max", "Min"), operands[1:], strict=False) if bound]
        return reduce(lambda data, step: apply(step[0], data, step[1]), bounds, given[0])
    if op == "Sum":
        return reduce(partial(apply, "Add"), given)
    if op == "Where":
        return _map(op, np.where, given, given[1].dtype)
    if op in COMPARISONS:
        return _map(op, NUMPY[op], given, ir.DataType.BOOL)
    if op == "Mod":
        function: Callable[..., Array] = partial(_modulo, fmod=bool(attrs.get_int("fmod", 0)))
    elif op == "BitShift":
        function = partial(_shift, left={"LEFT": True, "RIGHT": False}[attrs["direction"].as_string()])
    elif op in _FUNCTIONS and not attrs:
        function = _FUNCTIONS[op]
    else:
        return None
    if op != "Pow" and len({expr.dtype for expr in given}) != 1:
        raise TypeError("its operands differ in type")
    return _map(op, function, given, given[0].dtype)
