"""Runs operators on the names of a tensor's features. Each result is a short sum of features times tables.

Only the last axes, of fixed size, are held as an array. The axes before them must stay as they are.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import COPIES, RESHAPES, SLICES, op_of, operands
from matchers.layers.analysis import Analysis, Dims
from matchers.lazy.expr import Array

SHUFFLES = RESHAPES | SLICES | COPIES | {"Gather", "Concat", "Neg"}
"""These move features, and at most change their signs."""
_MOST_ELEMENTS = 1 << 12


class Term(NamedTuple):
    """`sign * x[source] * table[entry]`"""

    source: int
    sign: int = 1
    table: tuple[ir.Value, int] | None = None
    """With the number of its last axes that `entry` counts through."""
    entry: int = 0


def names(tail: Sequence[int]) -> Array:
    features = np.empty(prod(tail), object)
    for index in range(features.size):
        features[index] = (Term(index),)
    return features.reshape(tail)


def step(
    analysis: Analysis, lead: Dims, node: ir.Node, known: Mapping[ir.Value, Array]
) -> list[Array] | None:
    shapes = [analysis.dims(value) for value in node.outputs]
    if not shapes or any(dims is None or dims[: len(lead)] != lead for dims in shapes):
        return None
    tails = [(dims or ())[len(lead) :] for dims in shapes]
    if not all(isinstance(x, int) for tail in tails for x in tail) or prod(tails[0]) > _MOST_ELEMENTS:
        return None
    try:
        results = _apply(analysis, len(lead), node, known)
        return results and [np.reshape(result, tail) for result, tail in zip(results, tails, strict=True)]
    except (ValueError, LookupError):
        return None  # It works on the leading axes, or on something that is not followed.


def _apply(
    analysis: Analysis, lead: int, node: ir.Node, known: Mapping[ir.Value, Array]
) -> list[Array] | None:
    op, inputs = op_of(node), operands(node)
    if op == "Mul":
        data, other = inputs if inputs[0] in known else inputs[::-1]
        is_aligned = len(analysis.dims(data) or ()) == len(analysis.dims(node.outputs[0]) or ())
        return _times(analysis, known[data], other) if is_aligned and other not in known else None
    first, rank = known[inputs[0]], lead + known[inputs[0]].ndim

    def inner(axis: int) -> int:
        if axis % rank < lead:
            raise ValueError
        return axis % rank - lead

    if analysis.is_copy(node) or op in RESHAPES:
        return [first]
    if op == "Transpose" and (order := list(node.attributes.get_ints("perm", ())))[:lead] == [*range(lead)]:
        return [first.transpose([inner(axis) for axis in order[lead:]])]
    if op == "Neg":
        return [_each(_signed, first, -1)]
    if op in ("Add", "Sub") and known[inputs[1]].ndim == first.ndim:
        return [_each(_sum, first, _each(_signed, known[inputs[1]], 1 if op == "Add" else -1))]
    if op == "Concat":
        return [np.concatenate([known[value] for value in inputs], inner(node.attributes["axis"].as_int()))]
    if op == "Split":
        axis = inner(node.attributes.get_int("axis", 0))
        return np.split(
            first, np.cumsum([(analysis.dims(y) or ())[lead + axis] for y in node.outputs[:-1]]), axis
        )
    if op == "Gather" and (indices := analysis.constant(inputs[1], _MOST_ELEMENTS)) is not None:
        return [np.take(first, indices.ravel(), inner(node.attributes.get_int("axis", 0)))]
    if op == "Slice":
        return _sliced(analysis, node, first, lead)
    if op == "MatMul" and (matrix := analysis.constant(inputs[1], 1 << 16)) is not None:
        return _permuted(first, matrix)
    return None


def _each(function: Any, *arrays: Any) -> Array:
    result = np.empty(np.broadcast_shapes(*map(np.shape, arrays)), object)
    np.frompyfunc(function, len(arrays), 1)(*arrays, out=result)
    return result


def _signed(terms: tuple[Term, ...], sign: float) -> tuple[Term, ...]:
    return tuple(term._replace(sign=term.sign * int(sign)) for term in terms)


def _sum(a: tuple[Term, ...], b: tuple[Term, ...]) -> tuple[Term, ...]:
    if len(a) + len(b) > 2:
        raise ValueError
    return a + b


def _times(analysis: Analysis, features: Array, other: ir.Value) -> list[Array] | None:
    dims, signs = analysis.dims(other), analysis.constant(other, features.size)
    if signs is not None and (abs(signs) == 1).all():
        last = signs.shape[-features.ndim or signs.ndim :]
        if signs.size == prod(last):
            return [_each(_signed, features, signs.reshape(last).astype(float))]
    tail = (dims or ())[max(len(dims or ()) - features.ndim, 0) :]
    if dims is None or not all(isinstance(size, int) for size in tail):
        return None

    def scaled(terms: tuple[Term, ...], entry: int) -> tuple[Term, ...]:
        if len(terms) != 1 or terms[0].table is not None:
            raise ValueError
        return (terms[0]._replace(table=(other, len(tail)), entry=entry),)

    return [_each(scaled, features, np.arange(prod(tail)).reshape(tail))]


def _sliced(analysis: Analysis, node: ir.Node, features: Array, lead: int) -> list[Array] | None:
    starts, ends, axes, steps = (analysis.ints(node, index) for index in range(1, 5))
    if not starts or ends is None or axes is None or steps is None:
        return None
    for axis, start, end, stride in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        place = axis % (lead + features.ndim) - lead
        if place >= 0:
            size = features.shape[place]
            features = np.take(features, np.array(range(size)[max(start, -size) : end : stride], int), place)
        elif start != 0 or stride != 1 or end < 2**31 - 1:
            return None
    return [features]


def _permuted(features: Array, matrix: Array) -> list[Array] | None:
    """A product with a matrix that only swaps features and their signs."""
    matrix = matrix.astype(np.float64)
    if matrix.ndim != 2 or not features.ndim or (np.abs(matrix).sum(0) != 1).any() or (matrix % 1).any():
        return None
    return [_each(_signed, np.take(features, np.abs(matrix).argmax(0), -1), matrix.sum(0))]
