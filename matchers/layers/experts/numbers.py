"""Runs the operators that ids are worked on with. Those that move elements take a trace's terms too."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from matchers.graph.dag import Dag
from matchers.graph.ops import COMPARISONS, GATHERS, LOGICAL, MOVES, NUMPY, UNPACKS
from matchers.layers.experts.terms import Untraceable
from matchers.lazy.evaluate import Evaluator
from matchers.lazy.expr import Array, Expr, known
from matchers.lazy.layout import Call
from matchers.lazy.lowering import lower_node

MOST_ELEMENTS = 1 << 24

Arrays = Sequence[Any]
"""None for an input that is left out."""

_LAZY = (
    MOVES | GATHERS | UNPACKS | COMPARISONS | LOGICAL | {"Not", "Clip", "Min", "Max", "Sum", "Pad", "Ceil"}
)
_PLAIN = COMPARISONS | LOGICAL | {"Add", "Sub", "Mul"}


def run(node: ir.Node, given: Arrays, dag: Dag) -> list[Array]:
    """Raises one of BAD_OPERANDS where a runtime fails too."""
    if node.op_type in _PLAIN:
        return [np.asarray(NUMPY[node.op_type](*given))]
    if node.op_type in _OWN:
        results = _OWN[node.op_type](node, *given)
        return list(results) if isinstance(results, tuple) else [np.asarray(results)]
    if node.op_type not in _LAZY:
        raise Untraceable("has no place in a block of experts")
    evaluator = Evaluator()
    results = lowered(node, [None if x is None else known(x) for x in given], dag)
    _require_small(max(expr.size for expr in results))
    data, lengths, *_ = *given, None
    is_split = node.op_type == "Split" and data is not None and lengths is not None
    if is_split and np.sum(lengths) != np.size(data, node.attributes.get_int("axis", 0)):
        raise ValueError("its parts do not add up")
    return [evaluator.whole(expr) for expr in results]


def lowered(node: ir.Node, operands: Sequence[Expr | None], dag: Dag) -> list[Expr]:
    return lower_node(Call(node, operands, Evaluator().whole), None, dag)


def _require_small(size: int) -> None:
    if size > MOST_ELEMENTS:
        raise Untraceable("gives too large a tensor to follow")


def _range(node: ir.Node, start: Array, limit: Array, step: Array) -> Array:
    _require_small((limit.item() - start.item()) // step.item())
    return np.arange(start.item(), limit.item(), step.item(), dtype=start.dtype)


def _top(node: ir.Node, data: Array, count: Array) -> tuple[Array, Array]:
    """Of equal elements, the first comes first."""
    axis = node.attributes.get_int("axis", -1)
    if not node.attributes.get_int("sorted", 1):
        raise Untraceable("gives its results in no defined order")
    order = np.argsort(-data if node.attributes.get_int("largest", 1) else data, axis, kind="stable")
    order = order.take(np.arange(count.item()), axis)
    return np.take_along_axis(data, order, axis), order


def _one_hot(node: ir.Node, ids: Array, depth: Array, values: Array) -> Array:
    count = int(depth.item())
    _require_small(count * ids.size)
    hot = np.where(ids < 0, ids + count, ids)[..., None] == np.arange(count)
    return np.asarray(np.moveaxis(values[hot.astype(np.intp)], -1, node.attributes.get_int("axis", -1)))


def _running_sum(node: ir.Node, data: Array, axis: Array) -> Array:
    flipped = (axis.item(),) * (node.attributes.get_int("reverse", 0) != 0)
    sums = np.flip(np.cumsum(np.flip(data, flipped), axis.item(), data.dtype), flipped)
    return sums - data if node.attributes.get_int("exclusive", 0) else sums


def reduced_axes(node: ir.Node, rank: int, given: Array | None) -> tuple[int, ...]:
    """Counted from the end."""
    axes = node.attributes.get_ints("axes", ()) if given is None else given.tolist()
    every = () if node.attributes.get_int("noop_with_empty_axes", 0) else range(rank)
    return tuple(axis % rank - rank for axis in axes or every)


def _reduce(node: ir.Node, data: Array, axes: Array | None = None) -> Any:
    how: Any = {"ReduceSum": np.add, "ReduceMax": np.maximum, "ReduceMin": np.minimum}[node.op_type]
    keeps = bool(node.attributes.get_int("keepdims", 1))
    return how.reduce(data, reduced_axes(node, data.ndim, axes), data.dtype, keepdims=keeps)


def _scatter(node: ir.Node, data: Array, indices: Array, updates: Array) -> Array:
    _require_small(data.size)
    places = list(np.moveaxis(indices, -1, 0))
    if node.op_type == "ScatterElements":
        if indices.shape != updates.shape:
            raise ValueError("its indices and updates differ in shape")
        places = list(np.indices(indices.shape))
        places[node.attributes.get_int("axis", 0)] = indices
    result = data.astype(np.result_type(data, updates))
    if (reduction := node.attributes.get_string("reduction", "none")) == "add":
        np.add.at(result, tuple(places), updates)
        return result
    written = np.zeros(data.shape[: len(places)], np.intp)
    np.add.at(written, tuple(places), 1)
    if reduction != "none" or written.max(initial=0) > 1:
        raise Untraceable("does not add up what it writes to one place")
    result[tuple(places)] = updates
    return result


def _gather_elements(node: ir.Node, data: Array, indices: Array) -> Array:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[node.attributes.get_int("axis", 0)] = indices
    return np.asarray(data[tuple(places)])


def _expand(node: ir.Node, data: Array, shape: Array) -> Array:
    return np.broadcast_to(data, np.broadcast_shapes(data.shape, tuple(shape)))


def _filled(node: ir.Node, shape: Array) -> Array:
    tensor = node.attributes.get_tensor("value")
    return np.broadcast_to(np.float32(0) if tensor is None else tensor.numpy().reshape(()), tuple(shape))


_OWN: dict[str, Callable[..., Any]] = {
    "Range": _range,
    "TopK": _top,
    "OneHot": _one_hot,
    "NonZero": lambda node, data: np.argwhere(data).T,
    "CumSum": _running_sum,
    **dict.fromkeys(("ReduceSum", "ReduceMax", "ReduceMin"), _reduce),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
    "Gather": lambda node, data, indices: data.take(indices, node.attributes.get_int("axis", 0)),
    "GatherElements": _gather_elements,
    "Expand": _expand,
    "ConstantOfShape": _filled,
}
