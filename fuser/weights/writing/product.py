"""A packed weight against activations, [..., K] -> [..., N], and its rows, [...] -> [..., K].

x -> [factor] -> [pad, gather] -> [twice, for planes] -> the low-bit node -> [+ group sums of x @ correction]
"""

import numpy as np
import onnx_ir as ir

from fuser.contracts.weights import Packing
from fuser.graph.arranging import leading_shape, pad_last, regroup, take_last
from fuser.graph.editing import Patch

# In a shorter row, GatherElements does not win back the time of the nodes that make its indices.
_MANY_COLUMNS = 256


def result_of(patch: Patch, node: ir.Node) -> ir.Value:
    """The low-bit node takes the name of the one that it replaces."""
    patch.inherit(node)
    return node.outputs[0]


def arrange(patch: Patch, x: ir.Value, rank: int | None, packing: Packing, by_elements: bool) -> ir.Value:
    """The activations times any factor, in the node's column order, with zeros against padding.

    `by_elements` allows GatherElements, which on a CPU sorts a row several times as fast as Gather.
    """
    columns, k = packing.columns, packing.k
    if packing.factor is not None:
        x = patch.op("Mul", x, patch.constant("channel_factors", packing.factor))
    if np.array_equal(columns[:k], np.arange(k)):
        return pad_last(patch, x, rank, len(columns) - k)
    padded = len(columns) > k
    x = pad_last(patch, x, rank, int(padded))
    if k < _MANY_COLUMNS or not by_elements:
        return take_last(patch, x, k + padded, columns)
    rows = leading_shape(patch, patch.op("Shape", x), 1, [1])
    indices = patch.op("Expand", patch.constant("columns", columns.astype(np.int32)), rows)
    return patch.op("GatherElements", x, indices, axis=-1)


def multiply(
    patch: Patch, x: ir.Value, rank: int | None, packing: Packing, bias: ir.Value | None
) -> ir.Value:
    """`x` is arranged, and of the form's type."""
    y = result_of(patch, packing.storage.multiply(patch, for_planes(patch, x, packing), packing, bias))
    if packing.correction is None:
        return y
    sums = group_sums(patch, x, rank, packing)
    extra = patch.op("MatMul", sums, patch.constant("correction", packing.correction))
    return patch.op("Add", y, patch.retype(extra, "float32", packing.form.dtype))


def for_planes(patch: Patch, x: ir.Value, packing: Packing) -> ir.Value:
    return patch.op("Concat", x, x, axis=-1) if packing.planes else x


def group_sums(patch: Patch, x: ir.Value, rank: int | None, packing: Packing) -> ir.Value:
    """What the correction multiplies. In float32, since a sum of float16 activations may overflow."""
    assert packing.correction is not None
    groups, width = packing.correction.shape.numpy()[0], len(packing.columns)
    size = min(packing.stride, width)
    x = pad_last(patch, patch.retype(x, packing.form.dtype, "float32"), rank, groups * size - width)
    grouped = regroup(patch, x, rank, 1, [groups, size])
    # onnxruntime 1.24 does not reduce an empty tensor along an axis that is counted from the end.
    if rank is None:
        sums = patch.op("MatMul", grouped, patch.constant("ones", np.ones((size, 1), np.float32)))
        return patch.with_axes("Squeeze", sums, [-1])
    return patch.with_axes("ReduceSum", grouped, [rank], keepdims=0)


def look_up(patch: Patch, indices: ir.Value, packing: Packing) -> ir.Value:
    form, width = packing.form, len(packing.columns)
    node, length = packing.storage.look_up(patch, indices, packing)
    rows, dtype = result_of(patch, node), form.dtype
    if packing.planes or packing.correction is not None:
        rows, dtype = patch.retype(rows, dtype, "float32"), "float32"
    if packing.planes:
        high, low = patch.slice(rows, -1, 0, width), patch.slice(rows, -1, width, 2 * width)
        rows, length = patch.op("Add", high, low), width
    places = np.argsort(packing.columns, kind="stable")[: packing.k]
    rows = take_last(patch, rows, length, places)
    if packing.correction is not None:
        table = np.ascontiguousarray(packing.correction.numpy().T)
        per_group = patch.op("Gather", patch.constant("correction_rows", table), indices)
        extra = take_last(patch, per_group, table.shape[1], places // packing.stride)
        rows = patch.op("Add", rows, extra)
    if packing.factor is not None:
        rows = patch.op("Mul", rows, patch.constant("channel_factors", packing.factor))
    return patch.retype(rows, dtype, form.dtype)
