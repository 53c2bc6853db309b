"""A product in integers whose activations are mixed, and then rounded with one scale for each row.

x -> Reshape -> MatMul(MIXER) -> Reshape -> Div(size) -> QuantizeLinear -> MatMulIntegerToFloat -> Mul(size)

A row's size is its largest magnitude, so one outlier would coarsen the whole row. Mixing spreads it over its
neighbours, at a quarter of its size. The weight's rows are mixed alike, which leaves the product as it was.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from matchers.graph.constants import constant_tensor, fixed_array
from matchers.graph.dag import sole_reader
from matchers.graph.ops import op_of, operand, operands
from matchers.lazy.expr import Array

OPERATOR = "MatMulIntegerToFloat"
_HADAMARD = 0.5 - np.eye(4, dtype=np.float32)
MIXER = np.kron(_HADAMARD, _HADAMARD)
"""It is its own inverse and its own transpose, and leaves equal neighbours as they are."""
STEP, ZERO = np.array(1 / 127, np.float32), np.array(128, np.uint8)
"""The grid of a row that has been divided by its size."""
LEAST_SIZE = np.array(1e-30, np.float32)


@dataclass(frozen=True)
class RowProduct:
    input: ir.Value
    """The mixed activations."""
    codes: ir.TensorProtocol
    """[k, n], int8"""
    scales: ir.TensorProtocol
    """[n]"""
    bias: ir.Value | None
    output: ir.Value


def is_mixing(node: ir.Node | None) -> bool:
    """Its matrix is no weight, and is never to be rounded."""
    return node is not None and op_of(node) == "MatMul" and _holds(operand(node, 1), MIXER)


def mixed_rank(value: ir.Value) -> int | None:
    """The rank of activations that have been mixed. None for any others."""
    product, shape = _made_by("Reshape", value, 2)
    if product is None or shape is None or not is_mixing(product.producer()):
        return None
    return None if (target := fixed_array(shape)) is None else len(target)


def match_row_product(node: ir.Node) -> RowProduct | None:
    if op_of(node) != f"com.microsoft.{OPERATOR}" or len(node.inputs) != 5 or None in node.inputs:
        return None
    rounded, weight, step, factors, zero = operands(node)
    quotient, own_step, own_zero = _made_by("QuantizeLinear", rounded, 3)
    x, size = _made_by("Div", quotient, 2)
    grids = (step, STEP), (own_step, STEP), (zero, ZERO), (own_zero, ZERO)
    if x is None or not _is_size(size, x) or not all(_holds(*each) for each in grids):
        return None
    codes, scales, scaling = constant_tensor(weight), constant_tensor(factors), sole_reader(node.outputs[0])
    if codes is None or scales is None or codes.dtype != ir.DataType.INT8 or len(codes.shape) != 2:
        return None
    if scaling is None or op_of(scaling) != "Mul" or scaling.inputs[1] is not size:
        return None
    columns, output = codes.shape.numpy()[1:], scaling.outputs[0]
    if scales.shape.numpy() != columns or codes.shape.numpy()[0] % len(MIXER) or not codes.size:
        return None
    if (adding := sole_reader(output)) is not None and op_of(adding) == "Add":
        bias = operands(adding)[1]
        if (tensor := constant_tensor(bias)) is not None and tensor.shape.numpy() == columns:
            return RowProduct(x, codes, scales, bias, adding.outputs[0])
    return RowProduct(x, codes, scales, None, output)


def _is_size(size: ir.Value | None, x: ir.Value) -> bool:
    highest, negated, least = _made_by("Max", size, 3)
    (lowest,), rank = _made_by("Neg", negated, 1), mixed_rank(x)
    if rank is None or not _holds(least, LEAST_SIZE):
        return False
    return _reduces("ReduceMax", highest, x, rank - 1) and _reduces("ReduceMin", lowest, x, rank - 1)


def _reduces(op: str, value: ir.Value | None, x: ir.Value, axis: int) -> bool:
    node = None if value is None else value.producer()
    if node is None or op_of(node) != op or node.inputs[0] is not x:
        return False
    is_along = list(node.attributes.get_ints("axes", ())) == [axis]
    is_along |= _holds(operand(node, 1), np.array([axis], np.int64))
    return is_along and node.attributes.get_int("keepdims", 1) == 1


def _made_by(op: str, value: ir.Value | None, count: int) -> tuple[ir.Value | None, ...]:
    """The inputs of the node that gives the value. All are None unless it is that operator, with so many."""
    node = None if value is None else value.producer()
    fits = node is not None and op_of(node) == op and len(node.inputs) == count
    return tuple(node.inputs) if node is not None and fits else (None,) * count


def _holds(value: ir.Value | None, array: Array) -> bool:
    tensor = None if value is None else constant_tensor(value)
    if tensor is None or (tensor.shape.numpy(), tensor.dtype.numpy()) != (array.shape, array.dtype):
        return False
    return np.array_equal(tensor.numpy(), array)
