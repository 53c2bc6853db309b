"""The steps after a product that scale or shift each of its output columns by a constant."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from matchers.graph.dag import Dag, sole_reader
from matchers.lazy.cone import constant_array
from matchers.weights.consumers.use import Use
from matchers.weights.weight import Floats

_FOLDED_TYPES = ("float32", "float16", "bfloat16")


class ColumnStep(NamedTuple):
    is_scale: bool
    column: Floats
    output: ir.Value


def column_steps(dag: Dag, use: Use, output: ir.Value, n: int) -> Iterator[ColumnStep]:
    if use.column_axis is None:
        return
    for term in use.terms:
        column = (
            np.ones(n, np.float32) if term.operand is None else _column(dag, use, term.operand, n, term.shape)
        )
        if column is None:
            return
        yield ColumnStep(term.operand is None, column * np.float32(term.factor), output)
    while (node := sole_reader(output)) is not None and not node.domain and len(node.inputs) == 2:
        first = node.inputs[0] is output
        other = node.inputs[1 if first else 0]
        if other is None or not (
            node.op_type in ("Add", "Mul") or (first and node.op_type in ("Sub", "Div"))
        ):
            return
        if (column := _column(dag, use, other, n)) is None or (node.op_type == "Div" and not column.all()):
            return
        if node.op_type in ("Sub", "Div"):
            column = -column if node.op_type == "Sub" else np.reciprocal(column)
        output = node.outputs[0]
        yield ColumnStep(node.op_type in ("Mul", "Div"), column, output)


def _column(
    dag: Dag, use: Use, value: ir.Value, n: int, shape: tuple[int, ...] | None = None
) -> Floats | None:
    """A constant as one number per output column, if it varies along N alone and adds no axis."""
    assert use.column_axis is not None
    array = constant_array(dag, value, most=n)
    if array is None or array.dtype.name not in _FOLDED_TYPES or array.size not in (1, n):
        return None
    shape = shape or array.shape
    if len(shape) > (use.rank or 1):
        return None
    if array.size > 1 and (len(shape) < -use.column_axis or shape[use.column_axis] != n):
        return None
    return np.broadcast_to(array.ravel(), n).astype(np.float32)
