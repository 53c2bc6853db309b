"""The few primitives that every ONNX operator in a weight's cone is lowered to.

Each knows its shape and type without being computed, and which window of its inputs a window of its
result needs. That is what keeps a dequantized weight from ever existing at full size.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]


class Window(NamedTuple):
    """The range [start, stop) of one axis, and all of the others."""

    axis: int
    start: int
    stop: int

    def of(self, array: Array) -> Array:
        return array[(slice(None),) * self.axis + (slice(self.start, self.stop),)]

    def shape(self, whole: Shape) -> Shape:
        return (*whole[: self.axis], self.stop - self.start, *whole[self.axis + 1 :])


Need = tuple["Expr", Window | None]


class Expr:
    """A tensor that is not computed yet. Types under 8 bits are computed one element per byte."""

    def __init__(self, inputs: Sequence["Expr"], shape: Sequence[int], dtype: ir.DataType) -> None:
        self.inputs = tuple(inputs)
        self.shape: Shape = tuple(int(dim) for dim in shape)
        if any(dim < 0 for dim in self.shape):
            raise ValueError(f"negative dimension in {list(self.shape)}")
        self.size = prod(self.shape)
        self.dtype = dtype
        self.node: ir.Node | None = None
        richest = max(self.inputs, key=lambda expr: expr.capacity, default=None)
        self.source: Stored | None = richest.source if richest else None
        """The stored tensor that contributes most."""
        self.capacity: int = richest.capacity if richest else 0
        """How many codes the stored data behind this tensor could hold."""
        by_shape = {expr.shape: expr.variety for expr in sorted(self.inputs, key=lambda expr: expr.variety)}
        self.variety: int = min(self.size, prod(by_shape.values())) if by_shape else self.size
        """About how many elements are no repeats of others. It tells codes from their expanded scales."""
        self.fed: frozenset[ir.Value] = frozenset().union(*(expr.fed for expr in self.inputs))
        """The graph inputs behind it."""

    def needs(self, window: Window) -> Sequence[Need] | None:
        """What `compute` takes to give that window. None if only the whole can be computed."""
        return None

    def compute(self, args: Sequence[Array], window: Window | None) -> Array:
        raise NotImplementedError


class Stored(Expr):
    """An initializer, a Constant, a graph input or an array that is already known."""

    def __init__(
        self,
        read: Callable[[], Array],
        shape: Sequence[int],
        dtype: ir.DataType,
        value: ir.Value | None = None,
    ) -> None:
        super().__init__((), shape, dtype)
        self.read = read
        self.value = value
        self.source = self
        self.capacity = self.size * (dtype.bitwidth if dtype.is_integer() else 8)

    def compute(self, args: Sequence[Array], window: Window | None) -> Array:
        array = self.read()
        if self.dtype.is_integer() and self.dtype.bitwidth < 8:
            spare = 8 - self.dtype.bitwidth
            # ml_dtypes keeps the low bits only, so the sign has to be extended.
            return (array.view(np.int8 if self.dtype.is_signed() else np.uint8) << spare) >> spare
        return array


def known(array: Array) -> Stored:
    return Stored(lambda: array, array.shape, ir.DataType.from_numpy(array.dtype))


def _broadcast_shape(*shapes: Sequence[int]) -> Shape:
    """np.broadcast_shapes fails on sizes past 64 bits, which have to reach the size limit."""
    axes = [set(dims) - {1} for dims in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(dims) > 1 for dims in axes):
        raise ValueError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return tuple(min(dims, default=1) for dims in reversed(axes))


def _broadcast_need(expr: Expr, rank: int, window: Window) -> Need:
    axis = window.axis - (rank - len(expr.shape))
    return expr, None if axis < 0 or expr.shape[axis] == 1 else window._replace(axis=axis)


class Map(Expr):
    """An elementwise function, with broadcasting. It may compute in a wider float type than `dtype`."""

    def __init__(
        self, op: str, function: Callable[..., Array], inputs: Sequence[Expr], dtype: ir.DataType
    ) -> None:
        super().__init__(inputs, _broadcast_shape(*(expr.shape for expr in inputs)), dtype)
        self.op = op
        self.function = function

    def needs(self, window: Window) -> Sequence[Need]:
        return [_broadcast_need(expr, len(self.shape), window) for expr in self.inputs]

    def compute(self, args: Sequence[Array], window: Window | None) -> Array:
        shape = window.shape(self.shape) if window else self.shape
        return np.broadcast_to(self.function(*map(compact, args)), shape)


def compact(array: Array) -> Array:
    """Undo broadcasting: the axes that only repeat shrink to length 1."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


class Lookup(Expr):
    """Rows of a small table, picked by a large tensor of indices."""

    def __init__(self, table: Expr, indices: Expr) -> None:
        super().__init__((table, indices), indices.shape + table.shape[1:], table.dtype)

    def needs(self, window: Window) -> Sequence[Need] | None:
        table, indices = self.inputs
        return [(table, None), (indices, window)] if window.axis < len(indices.shape) else None

    def compute(self, args: Sequence[Array], window: Window | None) -> Array:
        return np.asarray(np.take(args[0], args[1], axis=0))


class Opaque(Expr):
    """Any other operator. It is computed whole."""

    def __init__(
        self,
        function: Callable[[Sequence[Array]], Array],
        inputs: Sequence[Expr],
        shape: Shape,
        dtype: ir.DataType,
    ) -> None:
        super().__init__(inputs, shape, dtype)
        self.function = function

    def compute(self, args: Sequence[Array], window: Window | None) -> Array:
        return self.function(args)


class Layout(Expr):
    """Moves, repeats or drops elements, and changes none."""

    def applied_to(self, inputs: Sequence[Expr]) -> Expr:
        """The same movement of other tensors, of the inputs' shapes."""
        raise NotImplementedError


class Broadcast(Layout):
    def __init__(self, data: Expr, shape: Sequence[int]) -> None:
        super().__init__((data,), _broadcast_shape(data.shape, shape), data.dtype)

    def applied_to(self, inputs: Sequence[Expr]) -> Expr:
        return Broadcast(inputs[0], self.shape)

    def needs(self, window: Window) -> Sequence[Need]:
        return [_broadcast_need(self.inputs[0], len(self.shape), window)]

    def compute(self, args: Sequence[Array], window: Window | None) -> Array:
        return np.broadcast_to(args[0], window.shape(self.shape) if window else self.shape)


class Transpose(Layout):
    def __init__(self, data: Expr, perm: Sequence[int]) -> None:
        if sorted(perm) != list(range(len(data.shape))):
            raise ValueError(f"perm {list(perm)} does not fit rank {len(data.shape)}")
        super().__init__((data,), [data.shape[axis] for axis in perm], data.dtype)
        self.perm = tuple(perm)

    def applied_to(self, inputs: Sequence[Expr]) -> Expr:
        return Transpose(inputs[0], self.perm)

    def needs(self, window: Window) -> Sequence[Need]:
        return [(self.inputs[0], window._replace(axis=self.perm[window.axis]))]

    def compute(self, args: Sequence[Array], window: Window | None) -> Array:
        return args[0].transpose(self.perm)


class Reshape(Layout):
    def __init__(self, data: Expr, shape: Sequence[int]) -> None:
        super().__init__((data,), shape, data.dtype)
        if self.size != data.size:
            raise ValueError(f"cannot reshape {list(data.shape)} to {list(shape)}")

    def applied_to(self, inputs: Sequence[Expr]) -> Expr:
        return Reshape(inputs[0], self.shape)

    def _cover(self, window: Window) -> tuple[Window, int] | None:
        """The input's window that covers this one, and how many elements too early it starts.

        Both tensors are seen as [outer, rest], which takes an input axis with the same `outer` before it.
        """
        source = self.inputs[0].shape
        outer, inner = prod(self.shape[: window.axis]), prod(self.shape[window.axis + 1 :])
        axes = [axis for axis in range(len(source)) if prod(source[:axis]) == outer]
        if not axes:
            return None
        step = prod(source[axes[-1] + 1 :])
        start, stop = window.start * inner, window.stop * inner
        return Window(axes[-1], start // step, -(-stop // step)), start % step

    def needs(self, window: Window) -> Sequence[Need] | None:
        cover = self._cover(window)
        return None if cover is None else [(self.inputs[0], cover[0])]

    def compute(self, args: Sequence[Array], window: Window | None) -> Array:
        if window is None:
            return args[0].reshape(self.shape)
        shape = window.shape(self.shape)
        if args[0].size == prod(shape):
            return args[0].reshape(shape)
        cover = self._cover(window)
        assert cover is not None
        rows = args[0].reshape(prod(shape[: window.axis]), -1)
        return rows[:, cover[1] : cover[1] + prod(shape[window.axis :])].reshape(shape)


class Take(Layout):
    """Picks along one axis, by a range (a view) or by an array of indices from 0."""

    def __init__(self, data: Expr, axis: int, indices: range | Array) -> None:
        super().__init__((data,), Window(axis, 0, len(indices)).shape(data.shape), data.dtype)
        self.axis = axis
        self.indices = (
            indices if isinstance(indices, range) and indices.step > 0 else np.asarray(indices, np.int64)
        )

    def applied_to(self, inputs: Sequence[Expr]) -> Expr:
        return Take(inputs[0], self.axis, self.indices)

    def _cover(self, window: Window) -> Window | None:
        if window.axis != self.axis:
            return window
        picked = self.indices[window.start : window.stop]
        if isinstance(picked, range):
            return Window(self.axis, picked[0], picked[-1] + 1)
        start, stop = int(picked.min()), int(picked.max()) + 1
        # Scattered picks would compute most of the input again for every slab.
        return Window(self.axis, start, stop) if stop - start <= 8 * len(picked) + 64 else None

    def needs(self, window: Window) -> Sequence[Need]:
        return [(self.inputs[0], self._cover(window))]

    def compute(self, args: Sequence[Array], window: Window | None) -> Array:
        picked, first = self.indices, 0
        if window is not None and window.axis == self.axis:
            picked = picked[window.start : window.stop]
            first = cover.start if (cover := self._cover(window)) else 0
        if isinstance(picked, range):
            span = slice(picked.start - first, max(picked.stop - first, 0), picked.step)
            return args[0][(slice(None),) * self.axis + (span,)]
        return np.take(args[0], picked - first, axis=self.axis)


class Concat(Layout):
    def __init__(self, parts: Sequence[Expr], axis: int) -> None:
        if len({Window(axis, 0, 0).shape(part.shape) for part in parts}) != 1:
            raise ValueError(f"cannot concatenate shapes {[list(part.shape) for part in parts]}")
        length = sum(part.shape[axis] for part in parts)
        super().__init__(parts, Window(axis, 0, length).shape(parts[0].shape), parts[0].dtype)
        self.axis = axis
        self.capacity = sum({part.source: part.capacity for part in parts}.values())
        self.variety = sum(part.variety for part in parts)

    def applied_to(self, inputs: Sequence[Expr]) -> Expr:
        return Concat(inputs, self.axis)

    def needs(self, window: Window) -> Sequence[Need]:
        if window.axis != self.axis:
            return [(part, window) for part in self.inputs]
        needs: list[Need] = []
        first = 0
        for part in self.inputs:
            start, stop = max(window.start - first, 0), min(window.stop - first, part.shape[self.axis])
            if start < stop:
                needs.append((part, Window(self.axis, start, stop)))
            first += part.shape[self.axis]
        return needs

    def compute(self, args: Sequence[Array], window: Window | None) -> Array:
        if len(args) == 1:
            return args[0]
        if args[0].ndim == self.axis + 1 and all(arg.shape[-1] == 1 for arg in args):
            # An interleave. np.concatenate would copy it in runs of one element.
            result = np.empty((*args[0].shape[:-1], len(args)), np.result_type(*args))
            for place, arg in enumerate(args):
                result[..., place] = arg[..., 0]
            return result
        return np.concatenate(args, self.axis)


def walk(root: Expr, children: Callable[[Expr], Sequence[Expr]] = lambda expr: expr.inputs) -> list[Expr]:
    """The root and all below it, inputs first, without recursion."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False)]
    while stack:
        expr, finished = stack.pop()
        if finished:
            order.append(expr)
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((child, False) for child in children(expr))
    return order
