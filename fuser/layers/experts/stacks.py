"""The tensors in which our operator holds the experts' matrices. Each matrix is whole tiles of 16 columns.

floats   [experts, tiles, K padded to a multiple of 16, 16], in the node's type
codes    the bytes of a tiled weight, whose attributes the node has under a prefix
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from fuser.errors import FuserError
from fuser.formats import ACCURACIES, DOMAIN
from fuser.graph.editing import Patch
from fuser.kernels.tiled import SCALE_TYPES, TILE_N, TileLayout, holds, tile_floats
from fuser.layers.experts.matrices import Coding, Matrices, alike
from fuser.operators.layer import Unreadable
from fuser.operators.lowbit import tiled
from fuser.operators.lowbit.packed import Arrays
from fuser.storage.tensors import Bytes, Payload, StoredTensor, raw_size
from matchers.graph.constants import constant_tensor
from matchers.lazy.expr import Array


@dataclass(frozen=True)
class Stack:
    """What a node's attributes say of one of its stacks."""

    count: int
    n: int
    k: int
    layout: TileLayout | None = None
    """None for floats."""
    accuracy: str = "exact"

    @classmethod
    def of(cls, node: ir.Node, prefix: str, count: int, n: int, k: int) -> "Stack":
        own = {
            x.name.removeprefix(prefix): x.value
            for x in node.attributes.values()
            if x.name.startswith(prefix)
        }
        if "bits" not in own:
            return cls(count, n, k)
        try:
            layout = TileLayout.from_attributes(own)
        except FuserError as error:
            raise Unreadable(f"among its attributes {prefix}*, {error}") from None
        if layout.k != k or own.get("accuracy", "exact") not in ACCURACIES:
            raise Unreadable(f"its attribute {prefix}K or {prefix}accuracy is wrong")
        return cls(count, n, k, layout, own.get("accuracy", "exact"))

    @classmethod
    def holding(cls, *parts: Matrices) -> tuple["Stack", Sequence[Matrices]]:
        """One layout for several stacks, and their matrices in its coding."""
        first, *_ = common = alike(parts)
        if (coding := first.coding) is None:
            return cls(first.count, first.n, first.k), common
        scale_type = _scale_type(Matrices.joined(common))
        layout = TileLayout(first.k, *coding[:3], scale_type, coding.codebook)
        return cls(first.count, first.n, first.k, layout, coding.accuracy), common

    def attributes(self, prefix: str) -> dict[str, Any]:
        own = {} if self.layout is None else {**self.layout.attributes(), "accuracy": self.accuracy}
        return {prefix + name: value for name, value in own.items()}

    @property
    def padded(self) -> int:
        return self.n + -self.n % TILE_N

    @property
    def shape(self) -> tuple[int, ...]:
        if self.layout is None:
            return (self.count, self.padded // TILE_N, self.k + -self.k % TILE_N, TILE_N)
        return (self.count * self.layout.nbytes(self.n),)

    def tensor(self, matrices: Matrices, dtype: ir.DataType) -> ir.TensorProtocol:
        """It is put together whenever it is read, so a model's stacks are never in memory all at once."""
        layout, dtype = self.layout, ir.DataType.UINT8 if self.layout else dtype

        def read() -> Bytes:
            stack = np.empty(self.shape, dtype.numpy())
            for place, matrix in zip(stack.reshape(self.count, -1), matrices.each(), strict=True):
                place[:] = layout.pack(*matrix[:3]) if layout else tile_floats(matrix).ravel()
            return stack.reshape(-1).view(np.uint8).data

        return StoredTensor(Payload(raw_size(dtype, self.shape), read), dtype, self.shape)

    def matrices(self, value: ir.Value) -> Matrices:
        """The inverse of `tensor`."""
        tensor, layout = constant_tensor(value), self.layout
        if tensor is None or tensor.shape.numpy() != self.shape:
            raise Unreadable(f"its input '{value.name}' is no constant of the shape {list(self.shape)}")

        def each(unpack: Callable[[Array], Any]) -> Callable[[], Iterator[Any]]:
            return lambda: map(unpack, tensor.numpy().reshape(self.count, -1))

        def floats(flat: Array) -> Array:
            return flat.reshape(self.shape[1:]).swapaxes(1, 2).reshape(self.padded, -1)[: self.n, : self.k]

        if layout is None:
            return Matrices(self.count, self.n, self.k, None, each(floats))
        coding = Coding(layout.bits, layout.block_size, layout.zero_point, self.accuracy, layout.codebook)
        found = Matrices(
            self.count, self.n, self.k, coding, each(lambda x: Arrays(*layout.unpack(x, self.n)))
        )
        return replace(found, scale_type=layout.scale_type)

    def multiply(self, patch: Patch, x: ir.Value, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """By every matrix: [count or 1, rows, k] -> [count, rows, n]."""
        if self.layout is None:
            stack = patch.reshape(
                patch.op("Transpose", value, perm=[0, 2, 1, 3]), [self.count, -1, self.padded]
            )
            stack = patch.slice(stack, 1, 0, self.k) if self.k % TILE_N else stack
            return patch.op("MatMul", x, self._unpadded(patch, stack))
        attributes = {**self.attributes(""), "N": [self.count * self.padded], "matrices": self.count}
        inputs = [x, value, patch.ints(range(self.count))]
        y = patch.node(tiled.STACK.name, inputs, attributes, domain=DOMAIN).outputs[0]
        y.dtype = dtype
        return self._unpadded(patch, y)

    def _unpadded(self, patch: Patch, value: ir.Value) -> ir.Value:
        return value if self.padded == self.n else patch.slice(value, 2, 0, self.n)


def _scale_type(matrices: Matrices) -> str:
    """The smallest that holds every scale and zero point."""
    if matrices.scale_type is not None:
        return matrices.scale_type
    widest, *narrow = SCALE_TYPES
    for _, *arrays in matrices.each():
        floats = [x for x in arrays if x is not None and x.dtype != np.uint8]
        if not (narrow := [name for name in narrow if all(holds(name, x) for x in floats)]):
            return widest
    return narrow[0]
