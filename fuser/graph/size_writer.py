"""Writes the nodes that compute a symbolic size at run time."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import groupby
from typing import Any

import onnx_ir as ir

from fuser.graph.editing import Patch
from matchers.shapes import sizes
from matchers.shapes.sizes import Size


class Unavailable(Exception):
    """The size cannot be read from the given tensors."""


class SizeWriter:
    """Reads sizes from the shapes of `sources`, each given with its dimensions.

    The first that has one serves.
    """

    def __init__(self, patch: Patch, sources: Iterable[tuple[ir.Value, Sequence[Size]]]) -> None:
        self.patch = patch
        self._axes = [(size, value, axis) for value, dims in sources for axis, size in enumerate(dims)]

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
        if size.is_Add or size.is_Mul:
            op = "Add" if size.is_Add else "Mul"
            return reduce(lambda a, b: patch.op(op, a, b), map(self.size, size.args))
        raise Unavailable
