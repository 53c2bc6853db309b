"""The shapes of the operators that move, repeat or drop elements."""

from collections.abc import Callable, Sequence
from functools import reduce

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from matchers.shapes import sizes
from matchers.shapes.call import Call, Unknown
from matchers.shapes.facts import Dims
from matchers.shapes.sizes import Dim

TO_THE_END = 2**31 - 1
"""Exporters end an open Slice at this, or at a larger number."""


def _reshape(call: Call) -> list[Dims]:
    own, copies = call.input(0).dims, not call.attrs.get("allowzero")
    total = None if own is None else sizes.product(own)
    for item in call.items(1, "shape") or ():
        call.usually_not_negative(item)
    asked = [x if x == -1 or sizes.never_negative(x) else None for x in call.items(1, "shape") or ()]
    if copies:
        asked = [(None if own is None else own[axis]) if x == 0 else x for axis, x in enumerate(asked)]
    target = [_or_copied(call, asked, axis, total) if copies else x for axis, x in enumerate(asked)]
    if -1 in target:
        rest = [size for size in target if size != -1]
        for size in rest if copies else ():
            call.nonzero(size)
        if isinstance(total, int) and isinstance(part := sizes.product(rest), int) and total % part:
            raise ValueError("the elements cannot be divided up like that")
        target[target.index(-1)] = call.zeros.settled(sizes.quotient(total, sizes.product(rest)))
    elif target.count(None) == 1:
        # It may be -1 or 0 at run time, but the number of elements stays.
        known = sizes.product(size for size in target if size is not None)
        target[target.index(None)] = call.if_empty(known, None, sizes.ratio(total, known))
    elif own is not None:
        _same_count(call, own, target)
    return [tuple(None if size == -1 else size for size in target)]


def _or_copied(call: Call, asked: Sequence[Dim], axis: int, total: Dim) -> Dim:
    """A computed size that turns out to be 0 stands for the input's size on that axis."""
    size, own = asked[axis], call.input(0).dims
    if size is None or isinstance(size, int) or call.ordinary or (own is not None and axis >= len(own)):
        return size
    guard: Dim = size
    if -1 not in asked and None not in asked and call.zeros.implies(size, total):
        # An empty input needs a 0 somewhere, so the copy can only be more than 0 beside another 0.
        guard = sizes.add(size, sizes.product([*asked[:axis], *asked[axis + 1 :]]))
    return call.if_empty(guard, None if own is None else own[axis], size)


def _same_count(call: Call, before: Sequence[Dim], after: Sequence[Dim]) -> None:
    left, right, shared = list(before), list(after), []
    for size in before:
        if size is not None and size in right:
            left.remove(size)
            right.remove(size)
            shared.append(size)
    a, b = sizes.product(left), sizes.product(right)
    if not (isinstance(a, int) and isinstance(b, int)):
        call.usually_same(a, b)
    elif a != b and not call.zeros.cases(sizes.product(shared)):
        call.disputed()


def _flatten(call: Call) -> list[Dims]:
    dims, axis = call.dims(), call.attrs.get("axis", 1)
    return [(sizes.product(dims[:axis]), sizes.product(dims[axis:]))]


def _squeeze(call: Call) -> list[Dims]:
    dims, named = call.dims(), call.ints(1, "axes")
    if not named and not all(isinstance(size, int) for size in dims):
        raise Unknown
    axes = normalize_axis_tuple(named or [axis for axis, size in enumerate(dims) if size == 1], len(dims))
    for axis in axes:
        call.same(dims[axis], 1)
    return [tuple(size for axis, size in enumerate(dims) if axis not in axes)]


def _unsqueeze(call: Call) -> list[Dims]:
    dims, axes = list(call.dims()), call.ints(1, "axes") or []
    for axis in sorted(normalize_axis_tuple(axes, len(dims) + len(axes))):
        dims.insert(axis, 1)
    return [tuple(dims)]


def _transpose(call: Call) -> list[Dims]:
    dims = call.dims()
    perm = call.attrs.get("perm") or range(len(dims))[::-1]
    if sorted(perm) != list(range(len(dims))):
        raise ValueError("the permutation does not fit the rank")
    return [tuple(dims[axis] for axis in perm)]


def _expand(call: Call) -> list[Dims]:
    target = [size if sizes.never_negative(size) else None for size in call.items(1) or ()]
    return [call.broadcast(call.dims(), target)]


def _tile(call: Call) -> list[Dims]:
    return [tuple(sizes.multiply(*pair) for pair in zip(call.dims(), call.items(1) or (), strict=True))]


def _concat(call: Call) -> list[Dims]:
    parts = [call.dims(index) for index in range(len(call.inputs))]
    axis = normalize_axis_index(call.attrs["axis"], len(parts[0]))
    dims = list(parts[0])
    for before, part in enumerate(parts[1:], 1):
        for place, (a, b) in enumerate(zip(dims, part, strict=True)):
            if place == axis:
                dims[place] = _rejoined(a, b) or _rejoined(b, a) or sizes.add(a, b)
            elif a != b:
                dims[place] = call.usually_same(a, b)
                # onnxruntime does not look at the other sizes of an empty operand.
                if not call.ordinary:
                    full = any(not call.zeros.cases(sizes.product(x)) for x in parts[:before])
                    dims[place] = a if full else call.if_empty(sizes.product(part), a, b)
    return [tuple(dims)]


def _rejoined(rest: Dim, start: Dim) -> Dim:
    """The length of an axis, if these are those of its two parts, as when it is rolled."""
    if not isinstance(rest, sizes.NotBelowZero) or not isinstance(start, sizes.Least | sizes.NotBelowZero):
        return None
    whole = sizes.add(rest.args[0], start)
    fits = sizes.never_negative(whole) and any(sizes.at_most(sizes.plain(x), whole) for x in start.args)
    return whole if fits else None


def _split(call: Call) -> list[Dims]:
    dims, parts = call.dims(), call.items(1, "split")
    axis = normalize_axis_index(call.attrs.get("axis", 0), len(dims))
    if not parts:
        each = sizes.quotient(sizes.add(dims[axis], call.outputs - 1), call.outputs)
        last = sizes.subtract(dims[axis], sizes.multiply(each, call.outputs - 1))
        parts = [*[each] * (call.outputs - 1), last]
    else:
        call.same(dims[axis], reduce(sizes.add, parts))
    return [(*dims[:axis], part, *dims[axis + 1 :]) for part in parts]


def slice_bounds(start: Dim, end: Dim, length: Dim) -> tuple[Dim, Dim]:
    """Where a forward Slice starts and ends, counted from 0 and inside the axis."""

    def inside(index: Dim) -> Dim:
        if isinstance(index, int) and abs(index) >= TO_THE_END and not isinstance(length, int):
            return length if index > 0 else 0
        if sizes.never_negative(index):
            return sizes.least(index, length)
        if isinstance(index, int):
            return sizes.not_below_zero(sizes.add(length, index))
        return None

    return inside(start), inside(end)


def _slice(call: Call) -> list[Dims]:
    dims, starts, ends = list(call.dims()), call.items(1, "starts") or (), call.items(2, "ends") or ()
    axes = normalize_axis_tuple(call.ints(3, "axes") or list(range(len(starts))), len(dims))
    for axis, start, end, step in zip(axes, starts, ends, call.items(4) or [1] * len(starts), strict=True):
        length = dims[axis]
        last_few = None if isinstance(start, int) else sizes.subtract(0, start)
        if step == 1 and isinstance(end, int) and end >= TO_THE_END and sizes.never_negative(last_few):
            fits = call.ordinary and not sizes.at_most(length, last_few)
            taken = last_few if fits else sizes.least(last_few, length)
            dims[axis] = call.if_empty(last_few, length, taken)  # `x[-0:]` is all of x.
        elif isinstance(step, int) and step > 0:
            first, last = slice_bounds(start, end, length)
            span = sizes.not_below_zero(sizes.subtract(last, first))
            dims[axis] = sizes.quotient(sizes.add(span, step - 1), step)
        elif (
            isinstance(length, int)
            and all(isinstance(x, int) for x in (start, end, step))
            and end < TO_THE_END
        ):
            dims[axis] = len(range(length)[max(start, -length) : end : step])
        else:
            dims[axis] = None
    return [tuple(dims)]


def _pad(call: Call) -> list[Dims]:
    dims, pads = list(call.dims()), call.items(1, "pads")
    if pads is None:
        raise Unknown
    axes = normalize_axis_tuple(call.ints(3) or list(range(len(dims))), len(dims))
    for axis, front, back in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] = sizes.add(dims[axis], sizes.add(front, back))
    return [tuple(dims)]


def _gather(call: Call) -> list[Dims]:
    dims = call.dims()
    axis = normalize_axis_index(call.attrs.get("axis", 0), len(dims))
    return [(*dims[:axis], *call.dims(1), *dims[axis + 1 :])]


def _scatter(call: Call) -> list[Dims]:
    """It has one place for each update. An update of ScatterND fills the axes that a place leaves open."""
    places, updates = (call.input(index).dims or () for index in (1, 2))
    for size, count in zip(places[:-1] if call.op == "ScatterND" else places, updates, strict=False):
        call.same(size, count)
    if call.op == "ScatterND" and places and updates:
        for size, own in zip(call.dims()[::-1], updates[len(places) - 1 :][::-1], strict=False):
            call.same(size, own)
    return [call.dims()]


LAYOUT_RULES: dict[str, Callable[[Call], list[Dims]]] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Expand": _expand,
    "Tile": _tile,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Gather": _gather,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
}
"""Each output has the type of the first input."""
