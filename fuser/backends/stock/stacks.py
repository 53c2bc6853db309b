"""A stack of packed matrices as a node each: [..., M, K] -> [..., M, N].

x -> Split -> a MatMulNBits for each matrix -> Concat

With a router's indices, the rows are sorted by matrix first, and put back afterwards.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
import onnx_ir as ir

from fuser.graph.arranging import leading_shape
from fuser.graph.editing import Patch
from fuser.graph.grouping import Groups, Product
from matchers.lazy.expr import Shape


def multiply_each(
    patch: Patch, x: ir.Value, dims: Sequence[object] | None, shape: Shape, product: Product
) -> ir.Value:
    """`shape` is the stack's batch axes, and `dims` what is known of those of `x`."""
    sizes: Sequence[object] = [None] * len(shape) if dims is None else [*[1] * len(shape), *dims][len(dims) :]
    if dims is None or any(
        size != 1 and own not in (1, size) for size, own in zip(shape, sizes, strict=True)
    ):
        x, sizes = patch.op("Expand", x, patch.ints([*shape, 1, 1])), list(shape)
    elif len(dims) < len(shape):
        x = patch.unsqueeze(x, range(len(shape) - len(dims)))

    def joined(rows: ir.Value, place: int, first: int) -> ir.Value:
        if place == len(shape):
            return product(rows, first)
        size, axis, step = shape[place], place - len(shape) - 2, prod(shape[place + 1 :])
        if size == 1:
            return joined(rows, place + 1, first)
        parts = [rows] * size if sizes[place] == 1 else patch.split(rows, [1] * size, axis)
        results = [joined(part, place + 1, first + index * step) for index, part in enumerate(parts)]
        return patch.op("Concat", *results, axis=axis)

    return joined(x, 0, 0)


def multiply_routed(
    patch: Patch, x: ir.Value, indices: ir.Value, count: int, widths: tuple[int, int], product: Product
) -> ir.Value:
    """`widths` are the last axes of `x` and of the result. A matrix that no index picks gets no rows."""
    # This counts a negative index from the end, and fails on one out of range, as the original does.
    indices = patch.op(
        "Gather", patch.constant("matrices", np.arange(count, dtype=np.int64)[:, None]), indices
    )
    x = patch.op("Expand", x, patch.op("Concat", patch.op("Shape", indices), patch.ints([1]), axis=0))
    shape = patch.op("Shape", x)
    of_row = patch.reshape(patch.op("Expand", indices, patch.slice(shape, 0, 0, -1)), [-1])
    groups = Groups.by(patch, of_row, count)
    y = groups.unsort(groups.multiply(groups.sort(patch.reshape(x, [-1, widths[0]])), product))
    return patch.op("Reshape", y, leading_shape(patch, shape, 1, [widths[1]]), allowzero=1)
