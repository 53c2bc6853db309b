"""What stands around the experts in every stock form: a row for each choice, and the weighted sum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from fuser.graph.arranging import leading_shape, reshaped
from fuser.layers.experts.matrices import Matrices
from fuser.layers.experts.operator import Input, Mlps
from fuser.operators.layer import Layer
from matchers.lazy.expr import Array


@dataclass(frozen=True)
class Choices:
    layer: Layer
    mlps: Mlps
    ids: ir.Value
    """[choices], each from 0 up."""
    weights: ir.Value
    """[rows, chosen]"""

    @classmethod
    def of(cls, layer: Layer, mlps: Mlps) -> Self:
        patch, weights = layer.patch, layer.typed(Input.WEIGHTS, layer.dtype)
        # This counts a negative id from the end, and fails on one that is out of range.
        ids = patch.op(
            "Gather", patch.ints(range(mlps.gate.count)), patch.reshape(layer.input(Input.IDS), [-1])
        )
        return cls(layer, mlps, ids, patch.op("Flatten", weights, axis=-1))

    @property
    def first(self) -> list[Matrices]:
        """Those that read the rows, and so make one product."""
        return list(filter(None, (self.mlps.gate, self.mlps.up)))

    def rows(self) -> ir.Value:
        """[choices, width]"""
        patch, width = self.layer.patch, self.mlps.gate.k
        x, weights = (
            patch.reshape(self.layer.input(Input.X), [-1, 1, width]),
            patch.unsqueeze(self.weights, [2]),
        )
        if self.mlps.weights_first:
            return patch.reshape(patch.op("Mul", x, weights), [-1, width])
        return patch.reshape(patch.op("Expand", x, patch.op("Shape", weights)), [-1, width])

    def summed(self, results: ir.Value) -> ir.Value:
        """[choices, width] -> the layer's result."""
        patch, width = self.layer.patch, self.mlps.down.n
        by_row = reshaped(patch, results, [patch.size(self.weights, 0), patch.size(self.weights, 1), width])
        if self.mlps.weights_first:
            y = patch.with_axes("ReduceSum", by_row, [1])
        else:
            y = patch.op("MatMul", patch.unsqueeze(self.weights, [1]), by_row)
        shape = patch.op("Shape", self.layer.input(Input.X))
        return reshaped(patch, y, [leading_shape(patch, shape, 1, [width])])


def biases(parts: Sequence[Matrices], dtype: ir.DataType) -> list[Array]:
    """For gate and up as one product: a bias for each, or for neither."""
    if all(part.bias is None for part in parts):
        return []
    return [(np.zeros((x.count, x.n)) if x.bias is None else x.bias).astype(dtype.numpy()) for x in parts]


def keeps_scales(mlps: Mlps, dtype: ir.DataType) -> bool:
    """A stock operator has them in the type of its activations."""
    types = {each.scale_type for each in (mlps.gate, mlps.down) if each.coding}
    return dtype == ir.DataType.FLOAT or types <= {"float16"}
