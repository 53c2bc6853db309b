"""The Gathers and Scatters, which with constant indices only move elements."""

from collections.abc import Callable
from math import prod

import numpy as np

from matchers.lazy.evaluate import take
from matchers.lazy.expr import Array, Concat, Expr, Lookup, Reshape, Shape, Take
from matchers.lazy.layout import Call


def _from_zero(indices: Array, length: int) -> Array:
    if indices.dtype.kind != "i" or ((indices < -length) | (indices >= length)).any():
        raise IndexError("an index is out of range")
    return np.where(indices < 0, indices + length, indices)


def _indices(call: Call) -> Expr:
    indices = call.operand(1)
    if indices is None or not indices.dtype.is_integer():
        raise ValueError("it has no integer indices")
    return indices


def _as_rows(data: Expr, depth: int) -> Expr:
    """The first `depth` axes as one."""
    return data if depth == 1 else Reshape(data, (prod(data.shape[:depth]), *data.shape[depth:]))


def _element_numbers(call: Call) -> Array:
    """Where in the flat data the indices of a GatherElements or ScatterElements point."""
    indices, axis, shape = call.array(1), call.axis(0), call.data.shape
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = _from_zero(indices, shape[axis])
    return np.ravel(np.ravel_multi_index(places, shape))


def _row_numbers(call: Call, leading: Shape) -> Array:
    """Which rows of `_as_rows` the indices of a GatherND or ScatterND name."""
    columns = zip(np.moveaxis(call.array(1), -1, 0), leading, strict=True)
    return np.ravel(np.ravel_multi_index([_from_zero(column, length) for column, length in columns], leading))


def _gather(call: Call) -> Expr:
    data, indices, axis = call.data, _indices(call), call.axis(0)
    if axis == 0 and indices.size > data.size and not data.fed:
        return Lookup(data, indices)
    picked = take(data, axis, _from_zero(call.array(1), data.shape[axis]).ravel())
    return Reshape(picked, (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))


def _gather_elements(call: Call) -> Expr | None:
    data, indices = call.data, _indices(call)
    if indices.size > data.size:
        return None  # A table: the indices may be the codes, and must stay in sight.
    return Reshape(Take(Reshape(data, (data.size,)), 0, _element_numbers(call)), indices.shape)


def _gather_rows(call: Call) -> Expr | None:
    data, indices = call.data, _indices(call)
    if call.node.attributes.get_int("batch_dims", 0):
        return None
    depth = indices.shape[-1]
    if depth == 1 and indices.size > data.size:
        return Lookup(data, Reshape(indices, indices.shape[:-1]))
    picked = take(_as_rows(data, depth), 0, _row_numbers(call, data.shape[:depth]))
    return Reshape(picked, (*indices.shape[:-1], *data.shape[depth:]))


def _scatter(call: Call) -> Expr | None:
    """This is how torch exports an assignment to a slice."""
    data, updates = call.data, call.operand(2)
    if updates is None or call.node.attributes.get_string("reduction", "none") != "none":
        return None
    if call.node.op_type == "ScatterND":
        depth = _indices(call).shape[-1]
        rows = _row_numbers(call, data.shape[:depth])
    else:
        depth, rows = len(data.shape), _element_numbers(call)
    return Reshape(_overwritten(_as_rows(data, depth), rows, updates), data.shape) if len(rows) else data


def _overwritten(data: Expr, rows: Array, updates: Expr) -> Expr:
    length = data.shape[0]
    origin = np.arange(length)
    origin[rows] = length + np.arange(len(rows))
    if np.count_nonzero(origin >= length) != len(rows):
        raise ValueError("it writes a place twice, in no defined order")
    updates = Reshape(updates, (len(rows), *data.shape[1:]))
    first, last = int(rows[0]), int(rows[0]) + len(rows)
    if np.array_equal(rows, np.arange(first, last)):
        parts = [Take(data, 0, range(first)), updates, Take(data, 0, range(last, length))]
        return Concat([part for part in parts if part.shape[0]], 0)
    return Take(Concat([data, updates], 0), 0, origin)


LOWERINGS: dict[str, Callable[[Call], Expr | None]] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_rows,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
}
