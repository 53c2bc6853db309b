"""Rows in groups, by a number that each has at run time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from fuser.graph.editing import Patch

GROUPING_OPSET = 14
"""From here on a Reshape can give an axis of length 0."""
Product = Callable[[ir.Value, int], ir.Value]
"""Writes the product of some rows with the matrix of that number."""


@dataclass(frozen=True)
class Groups:
    patch: Patch
    count: int
    order: ir.Value
    sizes: ir.Value

    @classmethod
    def by(cls, patch: Patch, numbers: ir.Value, count: int) -> Self:
        """`numbers` has one for each row, from 0 and under `count`."""
        belongs = patch.op(
            "Equal", patch.constant("groups", np.arange(count, dtype=np.int64)[:, None]), numbers
        )
        order = patch.op("Gather", patch.op("NonZero", belongs), patch.scalar(1, ir.DataType.INT64))
        sizes = patch.with_axes("ReduceSum", patch.cast(belongs, ir.DataType.INT64), [1], keepdims=0)
        return cls(patch, count, order, sizes)

    def sort(self, rows: ir.Value) -> ir.Value:
        return self.patch.op("Gather", rows, self.order)

    def multiply(self, rows: ir.Value, product: Product) -> ir.Value:
        """Of sorted rows. A matrix whose group is empty is not read."""
        groups = self.patch.node("Split", [rows, self.sizes], {"axis": 0}, outputs=self.count).outputs
        return self.patch.op("Concat", *(product(group, index) for index, group in enumerate(groups)), axis=0)

    def unsort(self, rows: ir.Value) -> ir.Value:
        patch, order = self.patch, self.order
        places = patch.op("ScatterElements", order, order, patch.count(patch.size(order, 0)))
        return patch.op("Gather", rows, places)
