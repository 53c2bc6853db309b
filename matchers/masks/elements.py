"""One element of a tensor, at places that are formulas, by following the nodes that compute it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import sympy
from numpy.typing import NDArray

from matchers.graph.constants import fixed_array
from matchers.graph.ops import RESHAPES
from matchers.masks import bounds
from matchers.masks.bounds import ANY, EITHER, Element, Shown, exact
from matchers.shapes import sizes
from matchers.shapes.inference import Shapes
from matchers.shapes.sizes import Dim, Size

Index: TypeAlias = tuple[Dim, ...]
"""None stands for any place along its axis."""

_DEEPEST = 100
_MOST_PLACES = 64
"""Of one tensor, so that the time is linear in the graph."""
_ELEMENTWISE: dict[str, Callable[..., Element]] = {
    **dict.fromkeys(("Identity", "Cast"), lambda x: x),
    "Neg": lambda x: bounds.multiply(-1, x),
    "Abs": lambda x: bounds.greatest(bounds.greatest(x, bounds.multiply(-1, x)), 0),
    "Add": bounds.add,
    "Sub": bounds.subtract,
    "Mul": bounds.multiply,
    **dict.fromkeys(("Min", "And"), lambda *xs: reduce(bounds.least, xs)),
    **dict.fromkeys(("Max", "Or"), lambda *xs: reduce(bounds.greatest, xs)),
    "Not": bounds.negate,
    "Equal": bounds.equal,
    "LessOrEqual": bounds.at_most,
    "GreaterOrEqual": lambda a, b: bounds.at_most(b, a),
    "Less": lambda a, b: bounds.negate(bounds.at_most(b, a)),
    "Greater": lambda a, b: bounds.negate(bounds.at_most(a, b)),
    "Where": bounds.choose,
}


@dataclass(frozen=True)
class RunFamily:
    """A family of runs, one for each value of the symbols. None of those is ever negative."""

    sizes: Mapping[Any, Size]
    """The model's open sizes, in those symbols."""
    padding: ir.Value | None
    """The input of [batch, keys] that holds 1 for a token and 0 for padding."""
    entries: Mapping[Index, tuple[int, Size]]
    """For some places of that input, the entry, and the sum of its row up to and with it."""


ANY_RUN = RunFamily({}, None, {})


class _Unknown(Exception):
    """The node is used in a way that is not followed."""


class ElementReader:
    """Sizes that meet are taken to be equal, and indices to be in range. All else is proved, or is open."""

    def __init__(self, shapes: Shapes, case: RunFamily) -> None:
        self._shapes, self._case = shapes, case
        self._known: dict[ir.Value, dict[Index, Element]] = {}
        self._depth = 0

    def size(self, size: Dim) -> Dim:
        return sizes.substituted(size, self._case.sizes)

    def broadcast(self, value: ir.Value, index: Index) -> Element:
        """The element that lands at `index` when the tensor is broadcast."""
        dims = self._shapes.fact(value).dims
        if dims is None or len(dims) > len(index):
            return bounds.typed(ANY, self._shapes.fact(value).dtype)
        places = zip(self._dims(value), index[len(index) - len(dims) :], strict=True)
        return self._at(value, tuple(0 if size == 1 else place for size, place in places))

    def _at(self, value: ir.Value | None, index: Index) -> Element:
        if value is None:
            raise _Unknown
        known = self._known.setdefault(value, {})
        if index not in known:
            self._depth += 1
            try:
                is_far = self._depth > _DEEPEST or len(known) > _MOST_PLACES
                found = ANY if is_far or len(self._dims(value)) != len(index) else self._read(value, index)
            except _Unknown:
                found = ANY
            self._depth -= 1
            known[index] = bounds.typed(found, self._shapes.fact(value).dtype)
        return known[index]

    def _read(self, value: ir.Value, index: Index) -> Element:
        fact, node = self._shapes.fact(value), value.producer()
        if value is self._case.padding:
            return EITHER if index not in self._case.entries else self._case.entries[index][0] and Shown(1)
        if fact.items and None not in fact.items and len(index) <= 1:
            place = index[0] if index else 0
            items = fact.items[place : place + 1] if isinstance(place, int) else fact.items
            return bounds.hull(*map(self._item, items or fact.items))
        if (array := fixed_array(value)) is not None:
            return _stored(array, index)
        if node is None or node.domain or value is not node.outputs[0]:
            raise _Unknown
        if node.op_type in _ELEMENTWISE:
            operands = (self.broadcast(x, index) for x in node.inputs if x is not None)
            return _ELEMENTWISE[node.op_type](*operands)
        if node.op_type not in _RULES:
            raise _Unknown
        return _RULES[node.op_type](self, node, index)

    def _item(self, item: Dim | float) -> Element:
        if isinstance(item, float):
            return bounds.between([item])
        return ANY if (size := self.size(item)) is None else size

    def _dims(self, value: ir.Value | None) -> Index:
        if (dims := self._shapes.fact(value).dims) is None:
            raise _Unknown
        return tuple(map(self.size, dims))

    def _list(self, node: ir.Node, position: int) -> list[Dim]:
        """A short input, such as a Slice's starts. Empty if it is left out."""
        if position >= len(node.inputs) or (value := node.inputs[position]) is None:
            return []
        dims = self._dims(value)
        if not isinstance(count := sizes.product(dims), int) or len(dims) > 1:
            raise _Unknown
        return [exact(self._at(value, (place,) * len(dims))) for place in range(count)]

    def _picked(self, pick: Element, size: Dim) -> Dim:
        """The place for an index that may count from the end."""
        place = exact(pick)
        place = sizes.add(place, size) if sizes.at_most(place, -1) else place
        return place if sizes.never_negative(place) else None

    def _first(self, node: ir.Node, index: Index) -> Element:
        if node.inputs[0] is None:
            raise _Unknown
        return self.broadcast(node.inputs[0], index)

    def _reshape(self, node: ir.Node, index: Index) -> Element:
        return self._at(
            node.inputs[0], _moved(index, self._dims(node.outputs[0]), self._dims(node.inputs[0]))
        )

    def _transpose(self, node: ir.Node, index: Index) -> Element:
        order = list(node.attributes.get_ints("perm", range(len(index))[::-1]))
        return self._at(node.inputs[0], tuple(index[order.index(axis)] for axis in range(len(index))))

    def _slice(self, node: ir.Node, index: Index) -> Element:
        starts, dims, places = self._list(node, 1), self._dims(node.inputs[0]), list(index)
        axes, steps = self._list(node, 3) or range(len(starts)), self._list(node, 4) or [1] * len(starts)
        if not starts or not len(starts) == len(axes) == len(steps):
            raise _Unknown
        for axis, start, step in zip(axes, starts, steps, strict=True):
            if not isinstance(axis, int):
                raise _Unknown
            first = self._picked(ANY if start is None else start, dims[axis])
            places[axis] = sizes.add(first, places[axis]) if step == 1 else None
        return self._at(node.inputs[0], tuple(places))

    def _concat(self, node: ir.Node, index: Index) -> Element:
        axis, found = node.attributes.get_int("axis", 0) % len(index), []
        place = index[axis]
        for part in node.inputs:
            after = sizes.subtract(place, self._dims(part)[axis])
            if not sizes.never_negative(after) and not sizes.at_most(place, -1):
                own = place if sizes.never_negative(place) else None
                found.append(self._at(part, (*index[:axis], own, *index[axis + 1 :])))
            place = after
        return bounds.hull(*found or [ANY])

    def _gather(self, node: ir.Node, index: Index) -> Element:
        (data, picks), dims = node.inputs, self._dims(node.inputs[0])
        axis = node.attributes.get_int("axis", 0) % len(dims)
        end = axis + len(self._dims(picks))
        place = self._picked(self._at(picks, index[axis:end]), dims[axis])
        return self._at(data, (*index[:axis], place, *index[end:]))

    def _gather_nd(self, node: ir.Node, index: Index) -> Element:
        (data, picks), dims = node.inputs, self._dims(node.inputs[0])
        *lead, depth = self._dims(picks)
        if node.attributes.get_int("batch_dims", 0) or not isinstance(depth, int):
            raise _Unknown
        row = (self._at(picks, (*index[: len(lead)], axis)) for axis in range(depth))
        return self._at(data, (*map(self._picked, row, dims), *index[len(lead) :]))

    def _scatter_nd(self, node: ir.Node, index: Index) -> Element:
        if not self.scatters_in_place(node, index):
            raise _Unknown
        return self._at(node.inputs[2], index)

    def scatters_in_place(self, node: ir.Node, index: Index) -> bool:
        """As exporters write `mask[:, :, :, :n] = ...`: each element goes to its own place."""
        picks = node.inputs[1]
        return (
            node.attributes.get_string("reduction", "none") == "none"
            and self._dims(picks) == (*self._dims(node.outputs[0]), len(index))
            and all(self._at(picks, (*index, axis)) == place for axis, place in enumerate(index))
        )

    def _range(self, node: ir.Node, index: Index) -> Element:
        start, limit, step = (self._at(x, (0,) * len(self._dims(x))) for x in node.inputs)
        if index[0] is None:
            return bounds.hull(start, limit)
        if exact(step) is None:  # A runtime may add floats up, step by step.
            raise _Unknown
        return bounds.add(start, bounds.multiply(step, index[0]))

    def _filled(self, node: ir.Node, index: Index) -> Element:
        fill = node.attributes.get_tensor("value")
        return 0 if fill is None else _stored(fill.numpy().reshape(()), ())

    def _triangle(self, node: ir.Node, index: Index) -> Element:
        beyond = sizes.subtract(sizes.subtract(index[-1], index[-2]), (self._list(node, 1) or [0])[0])
        inside = sizes.multiply(beyond, -1 if node.attributes.get_int("upper", 1) else 1)
        is_kept = EITHER if inside is None else bounds.at_most(inside, 0)
        return bounds.choose(is_kept, self._at(node.inputs[0], index), 0)

    def _running_sum(self, node: ir.Node, index: Index) -> Element:
        """Of the padding mask, which counts the tokens."""
        summed = node.inputs[0]
        while summed is not None and (cast := summed.producer()) is not None and cast.op_type == "Cast":
            summed = cast.inputs[0]
        is_plain = not any(node.attributes.get_int(name, 0) for name in ("exclusive", "reverse"))
        if summed is not self._case.padding or not is_plain or self._list(node, 1) not in ([1], [-1]):
            raise _Unknown
        if index in self._case.entries:
            return self._case.entries[index][1]
        length = self._dims(summed)[1]
        return ANY if length is None else bounds.hull(0, length)


_RULES: dict[str, Callable[[ElementReader, ir.Node, Index], Element]] = {
    **dict.fromkeys(("Expand", "CastLike"), ElementReader._first),
    **dict.fromkeys(RESHAPES, ElementReader._reshape),
    "Transpose": ElementReader._transpose,
    "Slice": ElementReader._slice,
    "Concat": ElementReader._concat,
    "Gather": ElementReader._gather,
    "GatherND": ElementReader._gather_nd,
    "ScatterND": ElementReader._scatter_nd,
    "Range": ElementReader._range,
    "ConstantOfShape": ElementReader._filled,
    "Trilu": ElementReader._triangle,
    "CumSum": ElementReader._running_sum,
}


def scatters_in_place(shapes: Shapes, node: ir.Node) -> bool:
    """Whether a ScatterND gives its updates, as they are."""
    dims = shapes.fact(node.outputs[0]).dims or ()
    places = sympy.symbols(f"place:{len(dims)}", integer=True, nonnegative=True)
    index = tuple(0 if size == 1 else place for size, place in zip(dims, places, strict=True))
    try:
        return ElementReader(shapes, ANY_RUN).scatters_in_place(node, index)
    except _Unknown:
        return False


def _stored(array: NDArray[Any], index: Index) -> Element:
    """In a table of two open places, only the diagonals that their distance allows count."""
    if array.dtype.kind in "OSUc":
        return ANY
    pairs = list(zip(index, array.shape, strict=True))
    fixed = [x if isinstance(x, int) and x < size else slice(None) for x, size in pairs]
    places = [x for x, pick in zip(index, fixed, strict=True) if isinstance(pick, slice)]
    parts = [np.asarray(array[tuple(fixed)])]
    if (formula := _counted(parts[0], places)) is not None:
        return formula
    if len(places) >= 2 and (distance := sizes.subtract(places[-1], places[-2])) is not None:
        (low, high), (rows, columns) = bounds.interval(distance), parts[0].shape[-2:]
        offsets = range(int(max(low, 1 - rows)), int(min(high, columns - 1)) + 1)
        parts = [parts[0].diagonal(offset, -2, -1) for offset in offsets]
    ends = [float(end) for part in parts if part.size for end in (part.min(), part.max())]
    return bounds.between(ends) if ends else ANY


def _counted(array: NDArray[Any], places: Sequence[Dim]) -> Dim:
    """The formula of integers that grow evenly along each axis, as indices do in a model of fixed sizes."""
    if array.dtype.kind != "i" or not array.size:
        return None
    total: Dim = int(array.flat[0])
    for axis, place in enumerate(places):
        steps = np.diff(array, axis=axis)
        if steps.any():
            step = int(steps.flat[0])
            total = sizes.add(total, sizes.multiply(step, place)) if (steps == step).all() else None
    return total


def _moved(index: Index, dims: Index, source: Index) -> Index:
    """The place in a tensor of the sizes `source` that a reshape to `dims` brings to `index`."""
    pairs = [(place, size) for place, size in zip(index, dims, strict=True) if size != 1]
    wanted = [size for size in source if size != 1]
    tail: list[Dim] = []
    while pairs and wanted and pairs[-1][1] is not None and pairs[-1][1] == wanted[-1]:
        wanted.pop()
        tail.insert(0, pairs.pop()[0])
    flat: Dim = 0
    for place, size in pairs:
        flat = sizes.add(sizes.multiply(flat, size), place)
    for size in reversed(wanted[1:]):
        flat, place = _divided(flat, size)
        tail.insert(0, place)
    places = iter([flat] * bool(wanted) + tail)
    return tuple(0 if size == 1 else next(places) for size in source)


def _divided(flat: Dim, size: Dim) -> Sequence[Dim]:
    """A quotient and a remainder, if the remainder is proved to lie below the size."""
    if flat is None or size is None or not (sizes.is_polynomial(flat) and sizes.is_polynomial(size)):
        return None, None
    if isinstance(flat, int) and isinstance(size, int):
        return divmod(flat, size) if size else (None, None)
    guess = sympy.div(flat, size, domain="ZZ")[0]
    for whole in (guess, guess - 1):
        rest = sizes.plain(sympy.expand_mul(flat - whole * size))
        if sizes.never_negative(rest) and sizes.at_most(sizes.add(rest, 1), size):
            return sizes.plain(whole), rest
    return None, None
