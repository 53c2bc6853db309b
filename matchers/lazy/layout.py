"""ONNX's operators that only move elements, lowered to the layout primitives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod

import numpy as np
import onnx_ir as ir
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from matchers.lazy.elementwise import computed_as
from matchers.lazy.evaluate import take
from matchers.lazy.expr import (
    Array,
    Broadcast,
    Concat,
    Expr,
    Lookup,
    Reshape,
    Shape,
    Take,
    Transpose,
    Window,
    known,
)


@dataclass(frozen=True)
class Call:
    """A node with its operands as lazy tensors."""

    node: ir.Node
    operands: Sequence[Expr | None]
    compute: Callable[[Expr], Array]

    @property
    def data(self) -> Expr:
        if self.operands[0] is None:
            raise ValueError("its first input is missing")
        return self.operands[0]

    def operand(self, index: int) -> Expr | None:
        return self.operands[index] if index < len(self.operands) else None

    def array(self, index: int) -> Array:
        if (expr := self.operand(index)) is None:
            raise ValueError(f"its input {index} is missing")
        return self.compute(expr)

    def ints(self, index: int, attribute: str = "") -> list[int] | None:
        """A list that is an input, or was an attribute in older opsets."""
        if self.operand(index) is not None:
            return [int(item) for item in self.array(index).ravel()]
        return list(attr.as_ints()) if (attr := self.node.attributes.get(attribute)) else None

    def axis(self, default: int) -> int:
        return normalize_axis_index(self.node.attributes.get_int("axis", default), len(self.data.shape))


def repeat(data: Expr, axis: int, times: int) -> Expr:
    """Each element `times` times in a row, as np.repeat."""
    before, length, after = data.shape[:axis], data.shape[axis], data.shape[axis + 1 :]
    spread = Broadcast(Reshape(data, (*before, length, 1, *after)), (*before, length, times, *after))
    return Reshape(spread, (*before, length * times, *after))


def _reshape(call: Call) -> Expr:
    shape = call.ints(1, "shape") or []
    if not call.node.attributes.get_int("allowzero", 0):
        shape = [dim or call.data.shape[axis] for axis, dim in enumerate(shape)]
    if shape.count(-1) == 1:
        shape[shape.index(-1)] = call.data.size // -prod(shape)
    return Reshape(call.data, shape)


def _flatten(call: Call) -> Expr:
    axis, shape = call.node.attributes.get_int("axis", 1), call.data.shape
    return Reshape(call.data, (prod(shape[:axis]), prod(shape[axis:])))


def _squeeze(call: Call) -> Expr:
    shape = call.data.shape
    named = normalize_axis_tuple(call.ints(1, "axes") or [], len(shape))
    axes = named or [axis for axis, dim in enumerate(shape) if dim == 1]
    return Reshape(call.data, [dim for axis, dim in enumerate(shape) if axis not in axes])


def _unsqueeze(call: Call) -> Expr:
    axes, shape = call.ints(1, "axes") or [], list(call.data.shape)
    for axis in sorted(normalize_axis_tuple(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return Reshape(call.data, shape)


def _transpose(call: Call) -> Expr:
    return Transpose(call.data, call.node.attributes.get_ints("perm") or range(len(call.data.shape))[::-1])


def _tile(call: Call) -> Expr:
    pairs = list(zip(call.ints(1) or [], call.data.shape, strict=True))
    single = Reshape(call.data, [dim for _, length in pairs for dim in (1, length)])
    return Reshape(Broadcast(single, [dim for pair in pairs for dim in pair]), [prod(pair) for pair in pairs])


def _slice(call: Call) -> Expr:
    starts, ends, data = call.ints(1, "starts") or [], call.ints(2, "ends") or [], call.data
    axes = normalize_axis_tuple(call.ints(3, "axes") or list(range(len(starts))), len(data.shape))
    for axis, start, end, step in zip(axes, starts, ends, call.ints(4) or [1] * len(starts), strict=True):
        length = data.shape[axis]
        if step < 0 and end >= 2**31 - 1:
            raise ValueError("runtimes disagree on a backward Slice that ends at the largest integer")
        # Python would start a backward slice before the first element; ONNX starts it on that element.
        data = take(data, axis, range(length)[max(start, -length) : end : step])
    return data


def _concat(call: Call) -> Expr:
    return Concat([expr for expr in call.operands if expr is not None], call.axis(0))


def _pad(call: Call) -> Expr | None:
    if call.node.attributes.get_string("mode", "constant") != "constant" or call.operand(1) is None:
        return None
    data, pads = call.data, call.ints(1) or []
    fill = Reshape(call.operand(2) or known(np.zeros((), computed_as(data.dtype))), ())
    axes = normalize_axis_tuple(call.ints(3) or list(range(len(data.shape))), len(data.shape))
    for axis, front, back in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        kept = Take(data, axis, range(max(-front, 0), data.shape[axis] - max(-back, 0)))
        before, after = (Broadcast(fill, Window(axis, 0, max(n, 0)).shape(data.shape)) for n in (front, back))
        data = Concat([part for part in (before, kept, after) if part is kept or part.size], axis)
    return data


def _shape(call: Call) -> Expr:
    attrs = call.node.attributes
    return known(np.array(call.data.shape[attrs.get_int("start", 0) : attrs.get_int("end")], np.int64))


def _constant_of_shape(call: Call) -> Expr:
    tensor = call.node.attributes.get_tensor("value")
    fill = np.zeros((), np.float32) if tensor is None else tensor.numpy().reshape(())
    return Broadcast(known(fill), call.ints(0) or [])


def pieces(data: Expr, axis: int, lengths: Sequence[int]) -> list[Expr]:
    edges = [min(edge, data.shape[axis]) for edge in accumulate(lengths, initial=0)]
    return [take(data, axis, range(start, stop)) for start, stop in pairwise(edges)]


def _split(call: Call) -> list[Expr]:
    axis, count = call.axis(0), len(call.node.outputs)
    return pieces(call.data, axis, call.ints(1, "split") or [-(-call.data.shape[axis] // count)] * count)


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


_LOWERINGS: dict[str, Callable[[Call], Expr | None]] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_rows,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "Identity": lambda call: call.data,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Expand": lambda call: Broadcast(call.data, call.ints(1) or []),
    "Tile": _tile,
    "Slice": _slice,
    "Concat": _concat,
    "Pad": _pad,
    "Shape": _shape,
    "Size": lambda call: known(np.array(call.data.size, np.int64)),
    "ConstantOfShape": _constant_of_shape,
}


def lower(call: Call) -> list[Expr] | None:
    """The node's outputs, or None if it is not one of the operators written here."""
    if call.node.op_type == "Split":
        return _split(call)
    lowering = _LOWERINGS.get(call.node.op_type)
    result = lowering(call) if lowering else None
    return None if result is None else [result]


# Their output is a sequence, which is a list of lazy tensors. torch exports chunk, unbind and stack so.
SEQUENCE_WRITERS = frozenset({"SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SplitToSequence"})

# Each item is an object, and a few bytes of a file could ask for millions.
_MOST_ITEMS = 1 << 12


def lower_sequence(call: Call, items: list[Expr]) -> list[Expr]:
    """A writer's items, or a reader's one output. `items` are those of the first input."""
    op = call.node.op_type
    if op in ("SequenceEmpty", "SequenceConstruct"):
        return [expr for expr in call.operands if expr is not None]
    if op == "SplitToSequence":
        return _split_to_sequence(call)
    if op == "SequenceAt":
        return [items[call.array(1).item()]]
    if op == "ConcatFromSequence":
        return [_concat_from_sequence(call, items)]
    if op == "SequenceInsert" and (item := call.operand(1)) is not None:
        position = len(items) if call.operand(2) is None else call.array(2).item()
        if abs(position) > len(items):
            raise IndexError("its position is out of range")
        return [*items[:position], item, *items[position:]]
    raise ValueError("it reads a sequence")


def _split_to_sequence(call: Call) -> list[Expr]:
    data, axis, split = call.data, call.axis(0), call.operand(1)
    lengths = call.ints(1) or [1]
    count = len(lengths) if split is not None and split.shape else -(-data.shape[axis] // lengths[0])
    if count > _MOST_ITEMS:
        raise ValueError(f"it makes a sequence of more than {_MOST_ITEMS} tensors")
    parts = pieces(data, axis, lengths * (count // len(lengths)))
    if split is not None or call.node.attributes.get_int("keepdims", 1) != 0:
        return parts
    return [Reshape(part, (*data.shape[:axis], *data.shape[axis + 1 :])) for part in parts]


def _concat_from_sequence(call: Call, items: list[Expr]) -> Expr:
    stacks = call.node.attributes.get_int("new_axis", 0)
    axis = normalize_axis_index(call.node.attributes["axis"].as_int(), len(items[0].shape) + stacks)
    if stacks:
        items = [Reshape(item, (*item.shape[:axis], 1, *item.shape[axis:])) for item in items]
    return Concat(items, axis)
