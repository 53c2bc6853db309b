"""What one node can be replaced by: a constant, or one of the values before it."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fuser.registry import dag_of
from fuser.storage.tensors import SparseTensor
from matchers.graph.constants import constant_tensor
from matchers.graph.ops import RESHAPES, op_of, operands
from matchers.graph.refusals import Refusal
from matchers.graph.scopes import all_nodes
from matchers.layers.analysis import FLOATS
from matchers.lazy import elementwise, layout
from matchers.lazy.cone import constant_array
from matchers.lazy.evaluate import BAD_OPERANDS, Evaluator
from matchers.lazy.expr import Array, known
from matchers.shapes.facts import MOST_ITEMS
from matchers.shapes.inference import Shapes

# A constant of this size takes no more room in the file than the node that it replaces.
_FREE_BYTES = 64
_MOST_PLACES = 1024
_NEUTRAL = {"Mul": 1, "Div": 1, "Add": 0, "Sub": 0}


def small_array(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else constant_tensor(value)
    return None if tensor is None or tensor.size > MOST_ITEMS or tensor.dtype.is_string() else tensor.numpy()


def folded(node: ir.Node, shapes: Shapes) -> Array | None:
    """The node's only output, if it is a small constant that does not make the file grow."""
    fact, inputs = shapes.fact(node.outputs[0]), operands(node)
    if node.op_type == "Constant":
        return (
            None
            if isinstance(constant_tensor(node.outputs[0]), SparseTensor)
            else small_array(node.outputs[0])
        )
    array = fact.array() if fact.is_constant else _computed(node, fact.dims, fact.dtype)
    # The second input gives only its type, but its reader would keep it from being fused away.
    if node.op_type == "CastLike" and fact.dtype in FLOATS and (source := small_array(inputs[0])) is not None:
        with np.errstate(over="ignore"):
            array = source.astype(fact.dtype.numpy())
    if array is None:
        return None
    freed = [x.nbytes for value in inputs if len(value.uses()) == 1 and (x := small_array(value)) is not None]
    return array if array.nbytes <= max(_FREE_BYTES, sum(freed)) else None


def nonzero_places(model: ir.Model) -> dict[ir.Node, Array]:
    """The result of each NonZero of a constant. Until it is folded, no size after it is known.

    torch's legacy exporter writes `repeat_interleave` with one.
    """
    nodes = [node for node in all_nodes(model) if op_of(node) == "NonZero" and node.inputs[0] is not None]
    if not nodes:
        return {}
    dag = dag_of(model)
    arrays = {node: constant_array(dag, operands(node)[0], _MOST_PLACES) for node in nodes}
    return {node: np.array(np.nonzero(x), np.int64) for node, x in arrays.items() if x is not None and x.ndim}


def _computed(node: ir.Node, dims: Sequence[object] | None, dtype: ir.DataType | None) -> Array | None:
    if dtype is None or dims is None or any(constant_tensor(value) is None for value in operands(node)):
        return None
    arrays = [small_array(value) for value in node.inputs]
    if not arrays or any(
        value is not None and x is None for value, x in zip(node.inputs, arrays, strict=True)
    ):
        return None
    evaluator, given = Evaluator(), [None if array is None else known(array) for array in arrays]
    try:
        moved = layout.lower(layout.Call(node, given, evaluator.whole))
        result = elementwise.lower(node, given) if moved is None else moved[0]
        if result is None or result.size > MOST_ITEMS or result.shape != dims:
            return None
        return np.array(evaluator.whole(result), dtype.numpy())
    except (Refusal, *BAD_OPERANDS):
        return None


def unchanged(node: ir.Node, shapes: Shapes) -> ir.Value | None:
    """An earlier value that equals the node's only output, for all inputs."""
    op, inputs, result = node.op_type, operands(node), shapes.fact(node.outputs[0])
    if not inputs:
        return None

    def is_alike(value: ir.Value) -> bool:
        return result.dtype is not None and result.dims is not None and shapes.fact(value)[:2] == result[:2]

    if op == "Identity" or (op == "Concat" and len(inputs) == 1):
        return inputs[0]
    if op in ("Cast", "CastLike"):
        return (
            inputs[0] if result.dtype is not None and shapes.fact(inputs[0]).dtype == result.dtype else None
        )
    if op == "Transpose":
        perm = list(node.attributes.get_ints("perm", ()))
        return inputs[0] if perm and perm == sorted(perm) else None
    if op in _NEUTRAL and len(inputs) == 2:
        for data, other in (inputs, inputs[::-1])[: 1 + (op in ("Mul", "Add"))]:
            array = small_array(other)
            # Adding 0 turns a float's -0 into 0.
            exact = _NEUTRAL[op] == 1 or (array is not None and array.dtype.kind in "iu")
            if array is not None and exact and (array == _NEUTRAL[op]).all() and is_alike(data):
                return data
    if op == "Slice":
        steps = shapes.fact(inputs[4]) if len(node.inputs) > 4 and len(inputs) == 5 else None
        forward = len(node.inputs) < 5 or (
            steps is not None and steps.items is not None and set(steps.items) == {1}
        )
        return inputs[0] if forward and is_alike(inputs[0]) else None
    if op in ("Expand", "Tile"):
        return inputs[0] if is_alike(inputs[0]) else None
    source = node.outputs[0]
    for _ in range(4):  # A few reshapes in a row may end where they began.
        producer = source.producer()
        if producer is None or producer.op_type not in RESHAPES or producer.domain:
            break
        if is_alike(source := operands(producer)[0]):
            return source
    return None


def fixed_target(node: ir.Node, shapes: Shapes) -> list[int] | None:
    """For a Reshape to a computed shape, a constant one that means the same, with 0 and -1 for the open
    sizes.
    """
    if node.op_type != "Reshape" or len(node.inputs) != 2 or constant_tensor(operands(node)[1]) is not None:
        return None
    before, after = shapes.fact(node.inputs[0]).dims, shapes.fact(node.outputs[0]).dims
    if before is None or after is None or 0 in after:
        return None
    target = [
        size if isinstance(size, int) else 0 if before[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(after)
    ]
    # Beside a size that may be 0, a -1 has no value. Only a target that had one before may keep it.
    items = shapes.fact(node.inputs[1]).items or ()
    had_it = -1 in target and -1 in items and items.index(-1) == target.index(-1)
    # With allowzero, onnxruntime finds one all the same.
    had_it = had_it and not node.attributes.get_int("allowzero", 0)
    return target if -1 not in target or (target.count(-1) == 1 and (had_it or 0 not in target)) else None
