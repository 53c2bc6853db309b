"""Tensors of a trace's terms, and what the operators do to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir

from matchers.graph.dag import Dag
from matchers.graph.ops import SAME_ORDER, SLICES
from matchers.graph.schemas import parse_einsum
from matchers.layers.activation.curves import Curve
from matchers.layers.experts import numbers, terms
from matchers.layers.experts.terms import Part, Stored, Sum, Untraceable
from matchers.lazy.evaluate import Evaluator
from matchers.lazy.expr import Array, Broadcast, Expr, Shape, Window, compact, known

Features = tuple[tuple[int, int], ...]

MOST_TERMS = 1 << 21
_ACROSS = "works across the features of a row"


@dataclass(frozen=True)
class Tensor:
    array: Array
    """Numbers, or terms. An axis of features has the length 1 here."""
    features: Features = ()
    """Those axes, counted from the end, and their true lengths. A row has one, and a matrix has two."""

    @classmethod
    def of(cls, shape: Shape, features: int, element: Callable[[int], Any]) -> "Tensor":
        """Its last axes are features, and the elements are made from their numbers."""
        leading = shape[: len(shape) - features]
        array = np.fromiter(map(element, range(prod(leading))), object, prod(leading))
        return cls(
            array.reshape(leading + (1,) * features), tuple((x, shape[x]) for x in range(-features, 0))
        )

    @classmethod
    def stored(cls, source: ir.Value, shape: Shape, features: int) -> "Tensor":
        if len(shape) < features:
            raise Untraceable("multiplies by a vector")
        return cls.of(shape, features, lambda index: Stored(source, index, shape[-features:]))

    @classmethod
    def rows(cls, function: terms.Function, shape: Shape) -> "Tensor":
        return cls.of(shape, 1, lambda token: Sum((Part(None, function, token),)))

    @property
    def has_terms(self) -> bool:
        return self.array.dtype == object

    @property
    def shape(self) -> Shape:
        shape = list(self.array.shape)
        for axis, width in self.features:
            shape[axis] = width
        return tuple(shape)

    def beside(self, features: Features) -> Array:
        """Its array, where it meets a tensor with these features. It has them too, or repeats along them."""
        if self.features:
            if self.features != features:
                raise Untraceable(_ACROSS)
            return self.array
        array = self.array
        for axis, width in (each for each in features if -each[0] <= array.ndim):
            first = Window(array.ndim + axis, 0, 1).of(array)
            if array.shape[axis] not in (1, width) or not np.all(compact(array) == compact(first)):
                raise Untraceable(_ACROSS)
            array = first
        return array


Operands = Sequence[Tensor | None]


def arrays_of(given: Operands) -> list[Any]:
    return [each and each.array for each in given]


def _features(given: Operands) -> Features:
    return next((each.features for each in given if each and each.features), ())


def _mapped(function: Callable[..., Any], *arrays: Any) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def elementwise(op: str | Curve, given: Operands) -> Tensor:
    features = _features(given)
    arrays: list[Any] = [each and each.beside(features) for each in given]
    if prod(np.broadcast_shapes(*map(np.shape, arrays))) > MOST_TERMS:
        raise Untraceable("gives too large a tensor to follow")
    if op in ("Add", "Sum", "Mul"):
        return Tensor(np.asarray(reduce(np.multiply if op == "Mul" else np.add, arrays), object), features)
    if op == "Where" and arrays[0].dtype == bool:
        return Tensor(np.where(*arrays), features)
    return Tensor(_mapped(partial(terms.elementwise, op), *arrays), features)


def summed(node: ir.Node, data: Tensor, axes: Array | None, dag: Dag) -> Tensor:
    gone = numbers.reduced_axes(node, data.array.ndim, axes)
    if any(axis in gone for axis, _ in data.features):
        raise Untraceable(_ACROSS)
    gone *= not node.attributes.get_int("keepdims", 1)
    features = tuple((axis + sum(each > axis for each in gone), width) for axis, width in data.features)
    return Tensor(numbers.run(node, [data.array, axes], dag)[0].astype(object), features)


def contracted(equation: str, a: Tensor, b: Tensor) -> Tensor:
    """An Einsum. It multiplies rows by matrices, or adds up rows with weights."""
    labels, wanted = parse_einsum(equation, [a.array.ndim, b.array.ndim])
    if any(len(set(own)) != x.array.ndim for own, x in zip(labels, (a, b), strict=True)):
        raise Untraceable("multiplies by a vector or a diagonal")
    order = list(dict.fromkeys([*wanted, *labels[0], *labels[1]]))

    def aligned(tensor: Tensor, own: Sequence[str]) -> Tensor:
        array = tensor.array.transpose([own.index(label) for label in order if label in own])
        array = np.expand_dims(array, [axis for axis, label in enumerate(order) if label not in own])
        return Tensor(array, tuple((order.index(own[x]) - len(order), width) for x, width in tensor.features))

    rows, other = sorted(map(aligned, (a, b), labels), key=lambda each: len(each.features))
    if len(other.features) < 2:
        result = elementwise("Mul", [rows, other])
    elif len(rows.features) == 1 and (inward := rows.features[0]) in other.features:
        outward = other.features[inputs_first := inward == other.features[0]]
        if inward[0] + len(order) < len(wanted) or rows.array.shape[outward[0]] != 1:
            raise Untraceable(_ACROSS)
        result = Tensor(_mapped(terms.product, rows.array, other.array, inputs_first), (outward,))
    else:
        raise Untraceable("multiplies a matrix by something other than the tokens' rows")
    extra = len(order) - len(wanted)
    if any(axis >= -extra for axis, _ in result.features):
        raise Untraceable(_ACROSS)
    array = np.asarray(np.add.reduce(result.array, tuple(range(-extra, 0))), result.array.dtype)
    return Tensor(array, tuple((axis + extra, width) for axis, width in result.features))


def columns(rows: Tensor, some: range) -> Tensor:
    ((axis, width),) = rows.features
    if some == range(width):
        return rows
    return Tensor(_mapped(lambda row: terms.columns(row, some), rows.array), ((axis, len(some)),))


def moved(node: ir.Node, given: Operands, dag: Dag) -> list[Tensor]:
    """By an operator of MOVES, GATHERS or SCATTERS."""
    op, data, features = node.op_type, given[0], _features(given)
    assert data is not None
    arrays = arrays_of(given)
    if op in SAME_ORDER:
        (result,) = _lowered(node, Broadcast(known(np.zeros(())), data.shape), arrays, dag)
        return [_reshaped(data, result.shape)]
    if op == "Transpose":
        rank = data.array.ndim
        order = list(node.attributes.get_ints("perm") or range(rank)[::-1])
        features = tuple((order.index(axis + rank) - rank, width) for axis, width in features)
        return [Tensor(data.array.transpose(order), features)]
    if op == "Expand":
        (shape,) = (x.shape for x in _lowered(node, Broadcast(known(np.zeros(())), data.shape), arrays, dag))
        if any(shape[axis] != width for axis, width in features):
            raise Untraceable(_ACROSS)
        return [Tensor(np.broadcast_to(data.array, _collapsed(shape, features)), features)]
    axes = _axes(node, data.array.ndim, arrays)
    if op in SLICES and len(features) == 1 and axes == [features[0][0]]:
        return [columns(data, some) for some in _cuts(node, data, arrays, dag)]
    if any(axis <= each for axis, _ in features for each in axes if op == "Gather" or axis == each):
        raise Untraceable(_ACROSS)
    whole = {"Concat": range(len(given)), "ScatterND": (0, 2), "ScatterElements": (0, 1, 2)}
    for place in whole.get(op, range(2 if op == "GatherElements" else 1)):
        each = given[place]
        if each is None or any(each.shape[axis] != width for axis, width in features):
            raise Untraceable(_ACROSS)
        arrays[place] = each.beside(features)
    if op in ("ScatterND", "ScatterElements", "Gather", "GatherElements"):
        results = [numbers.run(node, arrays, dag)[0].astype(object)]
    else:
        results = _by_places(node, arrays, len(arrays) if op == "Concat" else 1, dag)
    if any(result.shape[axis] != 1 for result in results for axis, _ in features):
        raise Untraceable(_ACROSS)
    return [Tensor(result, features) for result in results]


def _lowered(node: ir.Node, data: Expr, arrays: numbers.Arrays, dag: Dag) -> list[Expr]:
    return numbers.lowered(node, [data, *(None if x is None else known(x) for x in arrays[1:])], dag)


def _collapsed(shape: Shape, features: Features) -> Shape:
    return tuple(1 if axis in dict(features) else shape[axis] for axis in range(-len(shape), 0))


def _reshaped(data: Tensor, shape: Shape) -> Tensor:
    """An axis of features has to stay one axis."""

    def after(dims: Shape, axis: int) -> int:
        return prod(dims[len(dims) + axis + 1 :])

    features: dict[int, int] = {}
    for axis, width in data.features:
        fitting = (x for x in range(-1, -len(shape) - 1, -1) if shape[x] == width and x not in features)
        if not (new := next((x for x in fitting if after(shape, x) == after(data.shape, axis)), 0)):
            raise Untraceable(_ACROSS)
        features[new] = width
    return Tensor(data.array.reshape(_collapsed(shape, tuple(features.items()))), tuple(features.items()))


def _axes(node: ir.Node, rank: int, arrays: Sequence[Any]) -> list[int]:
    """Those along which the node picks or joins, counted from the end."""
    axes: Any = [node.attributes.get_int("axis", 0)] * (node.op_type != "Tile")
    if node.op_type in ("GatherND", "ScatterND"):
        axes = range(arrays[1].shape[-1] + node.attributes.get_int("batch_dims", 0))
    elif node.op_type == "Slice":
        axes = range(arrays[1].size) if len(arrays) < 4 or arrays[3] is None else arrays[3].tolist()
    return [axis % rank - rank for axis in axes]


def _cuts(node: ir.Node, rows: Tensor, arrays: numbers.Arrays, dag: Dag) -> list[range]:
    """The columns of each output."""
    ((axis, width),) = rows.features
    counted = np.arange(width).reshape(*[1] * (rows.array.ndim + axis), width, *[1] * (-axis - 1))
    cuts = [Evaluator().whole(expr).ravel().tolist() for expr in _lowered(node, known(counted), arrays, dag)]
    if not all(cut and cut[0] <= cut[-1] for cut in cuts):
        raise Untraceable(_ACROSS)
    return [range(cut[0], cut[-1] + 1, cut[1] - cut[0] if len(cut) > 1 else 1) for cut in cuts]


def _by_places(node: ir.Node, arrays: Sequence[Any], count: int, dag: Dag) -> list[Array]:
    """Moves the numbers of the elements of the first so many inputs."""
    data, start, places = arrays[:count], 0, []
    for array in data:
        places.append(np.arange(start, start := start + array.size).reshape(array.shape))
    elements = np.concatenate([array.ravel() for array in data], dtype=object)
    return [elements[x.ravel()].reshape(x.shape) for x in numbers.run(node, [*places, *arrays[count:]], dag)]
