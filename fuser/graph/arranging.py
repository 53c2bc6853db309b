"""Writes the few nodes that bring a tensor into another shape, and those that compute the sizes for it."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import groupby, permutations
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.graph.editing import Patch
from matchers.layers.named_axes import Atom, View, flat, length
from matchers.shapes import sizes
from matchers.shapes.sizes import Size

_Axes = Sequence[list[Atom]]
_Sized = Iterable[tuple[ir.Value, Sequence[Size]]]
_ALLOWZERO_SINCE = 14


class Unavailable(Exception):
    """The size cannot be read from the given tensors."""


class SizeWriter:
    """Reads sizes from the shapes of `sources`, each given with its dimensions.

    The first that has one serves. After them come `targets`, tensors that hold the given sizes.
    """

    def __init__(self, patch: Patch, sources: _Sized, targets: _Sized = ()) -> None:
        self.patch = patch
        self._axes = [(size, value, axis) for value, dims in sources for axis, size in enumerate(dims)]
        self._items = {size: (value, place) for value, held in targets for place, size in enumerate(held)}

    def shape(self, dims: Iterable[Size | ir.Value]) -> ir.Value:
        """A shape tensor. A value among the dimensions holds one size already."""
        parts: list[ir.Value] = []
        for fixed, run in groupby(dims, key=lambda size: isinstance(size, int)):
            found: list[Any] = list(run)
            parts += (
                [self.patch.ints(found)]
                if fixed
                else [x if isinstance(x, ir.Value) else self.size(x) for x in found]
            )
        if len(parts) > 1:
            return self.patch.op("Concat", *parts, axis=0)
        return parts[0] if parts else self.patch.ints([])

    def size(self, size: Any) -> ir.Value:
        """As an int64 tensor of one element."""
        patch, size = self.patch, sizes.plain(size)
        if isinstance(size, int):
            return patch.ints([size])
        for exactly in (True, False):
            for whole, value, axis in self._axes:
                times = 1 if whole == size else None if exactly else sizes.ratio(whole, size)
                if isinstance(times, int) and times > 0:
                    read = patch.size(value, axis)
                    return read if times == 1 else patch.op("Div", read, patch.ints([times]))
        if size in self._items:
            value, place = self._items[size]
            return patch.op("Gather", value, patch.ints([place]))
        if size.is_Add or size.is_Mul:
            op = "Add" if size.is_Add else "Mul"
            return reduce(lambda a, b: patch.op(op, a, b), map(self.size, size.args))
        # The batch, where one axis holds the windows of all images and another those of one.
        for (whole, above, axis), (part, below, place) in permutations(self._axes, 2):
            if sizes.multiply(part, size) == whole:
                divisor = patch.size(below, place)
                divisor = patch.op(
                    "Where", patch.op("Equal", divisor, patch.ints([0])), patch.ints([1]), divisor
                )
                return patch.op("Div", patch.size(above, axis), divisor)
        raise Unavailable

    def including(self, value: ir.Value, view: View) -> "SizeWriter":
        writer = SizeWriter(self.patch, [(value, list(map(length, view)))])
        writer._axes[:0], writer._items = self._axes, self._items
        return writer


def arrange(
    writer: SizeWriter, value: ir.Value, view: View, wanted: View, *, broadcasts: bool = False
) -> ir.Value:
    """The tensor is repeated along the atoms that it lacks.

    With `broadcasts`, an axis of which it has no atom at all gets the length 1 instead.
    """
    patch, have, want = writer.patch, [flat(axis) for axis in view], [flat(axis) for axis in wanted]
    present, writer = flat(*have), writer.including(value, view)
    if broadcasts:
        want = [[] if set(axis).isdisjoint(present) else axis for axis in want]
    order = flat(*want)
    if present != [atom for atom in order if atom in present]:
        # Reshaping is free, but a Transpose alone is better still.
        alike = len(have) == len(want) and all(axis in want for axis in have)
        runs = have if alike else _runs(have, order)
        perm = (
            _matching(runs, want)
            if alike
            else sorted(range(len(runs)), key=lambda i: order.index(runs[i][0]))
        )
        value = patch.op("Transpose", _reshaped(writer, value, have, runs), perm=perm)
        have = [runs[axis] for axis in perm]
    if len(present) < len(order):
        spread = sorted(
            [*_runs(have, order), *([x] for x in order if x not in present)],
            key=lambda run: order.index(run[0]),
        )
        value = _reshaped(writer, value, have, [run if run[0] in present else [] for run in spread])
        value = patch.op(
            "Expand", value, writer.shape(1 if run[0] in present else length(run) for run in spread)
        )
        have = spread
    return _reshaped(writer, value, have, want)


def _matching(have: _Axes, want: _Axes) -> list[int]:
    free = dict(enumerate(have))
    perm = []
    for axis in want:
        perm.append(next(place for place, own in free.items() if own == axis))
        del free[perm[-1]]
    return perm


def _runs(axes: _Axes, order: Sequence[Atom]) -> list[list[Atom]]:
    """The axes, cut wherever two neighbours part in the new order."""
    runs: list[list[Atom]] = []
    for axis in axes:
        for place, atom in enumerate(axis):
            if not place or order.index(atom) != order.index(axis[place - 1]) + 1:
                runs.append([])
            runs[-1].append(atom)
    return runs


def _reshaped(writer: SizeWriter, value: ir.Value, have: _Axes, want: _Axes) -> ir.Value:
    """An open size is taken from the tensor itself where it can be, since it may turn out to be 1."""
    patch = writer.patch
    if list(have) == list(want):
        return value
    if list(have) == [axis for axis in want if axis]:
        return patch.unsqueeze(value, [place for place, axis in enumerate(want) if not axis])
    target: list[int | None] = [
        length(axis)
        if isinstance(length(axis), int)
        else 0
        if list(have[place : place + 1]) == [axis]
        else None
        for place, axis in enumerate(want)
    ]
    if target.count(None) == 1 and 0 not in target:
        target[target.index(None)] = -1

    def computed(axis: list[Atom]) -> ir.Value:
        if axis in have:
            return patch.size(value, have.index(axis))
        parts = (length_in(patch, value, have, atom) or writer.size(atom.size) for atom in axis)
        return reduce(lambda a, b: patch.op("Mul", a, b), parts)

    pairs = zip(target, want, strict=True)
    return reshaped(patch, value, [computed(axis) if size is None else size for size, axis in pairs])


def reshaped(patch: Patch, value: ir.Value, target: Sequence[int | ir.Value]) -> ir.Value:
    """To sizes of which some are computed, and may be 0. The number 0 keeps the size of its axis."""
    writer = SizeWriter(patch, [])
    if all(isinstance(size, int) for size in target):
        return patch.op("Reshape", value, writer.shape(target))
    if patch.opset >= _ALLOWZERO_SINCE:
        literal = (patch.size(value, axis) if size == 0 else size for axis, size in enumerate(target))
        return patch.op("Reshape", value, writer.shape(literal), allowzero=1)
    # A computed 0 would keep a size. A -1 comes out as 0, unless another axis is empty too. The Where comes
    # last, as onnxruntime turns a computed item of a Concat into -1 whatever it is.
    shape, zeros = writer.shape(target), patch.ints([-1 if isinstance(size, int) else 0 for size in target])
    shape = patch.op("Where", patch.op("Equal", shape, zeros), patch.ints([-1]), shape)
    return patch.op("Reshape", value, shape)


def length_in(patch: Patch, value: ir.Value, view: View, atom: Atom) -> ir.Value | None:
    """The length of an open atom, from a tensor in which it shares its axis with fixed ones at most."""
    for place, axis in enumerate(map(flat, view)):
        if [each for each in axis if not isinstance(each.size, int)] == [atom]:
            size, rest = patch.size(value, place), length(each for each in axis if each is not atom)
            return size if rest == 1 else patch.op("Div", size, patch.ints([rest]))
    return None


def broadcast_length(patch: Patch, lengths: Sequence[ir.Value]) -> ir.Value:
    """Of an axis on which these meet. Max would take a 1 over a 0."""
    return reduce(lambda a, b: patch.op("Where", patch.op("Equal", a, patch.ints([1])), b, a), lengths)


def leading_shape(patch: Patch, shape: ir.Value, dropped: int, tail: list[int]) -> ir.Value:
    """`shape[:-dropped] + tail`"""
    return patch.op("Concat", patch.slice(shape, 0, 0, -dropped), patch.ints(tail), axis=0)


def regroup(patch: Patch, value: ir.Value, rank: int | None, dropped: int, tail: list[int]) -> ir.Value:
    """Reshape the last `dropped` axes to `tail`. `rank` is None where it is unknown."""
    if rank is not None:
        return patch.reshape(value, [*[0] * (rank - dropped), *tail])
    return patch.op("Reshape", value, leading_shape(patch, patch.op("Shape", value), dropped, tail))


def pad_last(patch: Patch, value: ir.Value, rank: int | None, count: int) -> ir.Value:
    """Append `count` zeros."""
    if not count:
        return value
    if rank is not None:
        return patch.op("Pad", value, patch.ints([*[0] * (2 * rank - 1), count]))
    zeros = patch.op("Mul", patch.op("Shape", value), patch.ints([0]))
    return patch.op("Pad", value, leading_shape(patch, patch.op("Concat", zeros, zeros, axis=0), 1, [count]))


def take_last(patch: Patch, value: ir.Value, width: int, indices: NDArray[np.int64]) -> ir.Value:
    """`value[..., indices]`, where the last axis is `width` long."""
    if not np.array_equal(indices, np.arange(len(indices))):
        # Gather along the last axis copies element by element, but one row is small beside the weight.
        return patch.op("Gather", value, patch.constant("columns", indices.astype(np.int32)), axis=-1)
    return value if len(indices) == width else patch.slice(value, -1, 0, len(indices))


def sum_last(patch: Patch, value: ir.Value) -> ir.Value:
    return patch.with_axes("ReduceSum", value, [-1], keepdims=0)
