"""A packed weight against activations: [..., K] -> [..., N].

x -> [factor] -> [pad, gather] -> [twice, for planes] -> MatMulNBits -> [+ group sums of x @ correction]
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fuser.graph.editing import Patch
from fuser.graph.last_axis import leading_shape, pad_last, regroup, take_last
from fuser.operators.lowbit import matmul_bnb4, tiled_matmul
from fuser.operators.lowbit import matmul_nbits as nbits
from fuser.registry import Packed
from fuser.targets import Form, Profile
from fuser.weights.fitting.packing import Packing
from matchers.graph.constants import fixed_array

# In a shorter row, GatherElements does not win back the time of the nodes that make its indices.
_MANY_COLUMNS = 256


def matmul_nbits(
    patch: Patch, inputs: Sequence[ir.Value | None], form: Form, k: int, n: int, level: int = 0
) -> ir.Value:
    node = nbits.emit(patch, inputs, form, k, n, level)
    patch.inherit(node)
    return node.outputs[0]


def multiply_again(
    patch: Patch, x: ir.Value, packed: Packed, form: Form, profile: Profile, level: int
) -> ir.Value:
    """An existing node anew, on its own tensors."""
    inputs = [x, *packed.node.inputs[1:], None, None, None][:6]
    ranked = (
        (2, packed.scales_rank, profile.scales_ranks),
        (3, packed.zero_point_rank, profile.zero_point_ranks),
    )
    if packed.repair:
        zeros = packed.repair.zero_points
        inputs[3] = patch.constant(
            "zero_points", zeros if profile.zero_point_ranks[0] == 2 else zeros.ravel()
        )
    for index, rank, allowed in ranked[: 1 if packed.repair else 2]:
        if (value := inputs[index]) is not None and rank not in (None, *allowed):
            shape = [packed.n, -1] if allowed[0] == 2 else [-1]
            # Behind a Reshape a constant is one no longer, and `form` would not be what is written.
            array = fixed_array(value)
            inputs[index] = (
                patch.reshape(value, shape) if array is None else patch.constant("rows", array.reshape(shape))
            )
    y = matmul_nbits(patch, inputs if form.bias else inputs[:5], form, packed.k, packed.n, level)
    return y if form.bias or inputs[5] is None else patch.op("Add", y, inputs[5])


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
    patch: Patch, x: ir.Value, rank: int | None, packing: Packing, bias: ir.Value | None, level: int
) -> ir.Value:
    """`x` is arranged, and of the form's type."""
    form = packing.form
    a = patch.op("Concat", x, x, axis=-1) if packing.planes else x
    b = patch.constant("weight", packing.b)
    if packing.layout is not None:
        node = tiled_matmul.emit(patch, [a, b, bias], packing.layout, [packing.n], form.accuracy)
        patch.inherit(node)
        y = node.outputs[0]
    elif packing.codebook is not None:
        assert packing.scales is not None
        inputs = [a, b, patch.constant("scales", packing.scales)]
        node = matmul_bnb4.emit(patch, inputs, packing.codebook, form.block_size, packing.node_k, packing.n)
        patch.inherit(node)
        y = node.outputs[0]
    else:
        assert packing.scales is not None
        scales = patch.constant("scales", packing.scales)
        zeros = None if packing.zero_points is None else patch.constant("zero_points", packing.zero_points)
        y = matmul_nbits(patch, [a, b, scales, zeros, None, bias], form, packing.node_k, packing.n, level)
    if packing.correction is None:
        return y
    extra = patch.op(
        "MatMul", group_sums(patch, x, rank, packing), patch.constant("correction", packing.correction)
    )
    return patch.op("Add", y, patch.convert(extra, "float32", form.dtype))


def group_sums(patch: Patch, x: ir.Value, rank: int | None, packing: Packing) -> ir.Value:
    """What the correction multiplies. In float32, since a sum of float16 activations may overflow."""
    assert packing.correction is not None
    groups, width = packing.correction.shape.numpy()[0], len(packing.columns)
    size = min(packing.stride, width)
    x = pad_last(patch, patch.convert(x, packing.form.dtype, "float32"), rank, groups * size - width)
    grouped = regroup(patch, x, rank, 1, [groups, size])
    # onnxruntime 1.24 does not reduce an empty tensor along an axis that is counted from the end.
    if rank is None:
        sums = patch.op("MatMul", grouped, patch.constant("ones", np.ones((size, 1), np.float32)))
        return patch.with_axes("Squeeze", sums, [-1])
    return patch.with_axes("ReduceSum", grouped, [rank], keepdims=0)
