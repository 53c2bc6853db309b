"""Rows of a packed weight: indices [...] -> [..., K]."""

import numpy as np
import onnx_ir as ir

from fuser.graph.editing import Patch
from fuser.graph.last_axis import take_last
from fuser.operators.lowbit import gather_block_quantized, tiled_gather
from fuser.weights.fitting.packing import Packing


def look_up(patch: Patch, indices: ir.Value, packing: Packing) -> ir.Value:
    form, width = packing.form, len(packing.columns)
    if packing.layout is not None:
        weight = patch.constant("weight", packing.b)
        node = tiled_gather.emit(patch, weight, indices, packing.layout, packing.n, form.dtype)
        patch.inherit(node)
        rows, length = node.outputs[0], packing.node_k
    else:
        rows, length = _gather_blocks(patch, indices, packing), packing.blocks * form.block_size
    dtype = form.dtype
    if packing.planes or packing.correction is not None:
        rows, dtype = patch.convert(rows, dtype, "float32"), "float32"
    if packing.planes:
        rows, length = (
            patch.op("Add", patch.slice(rows, -1, 0, width), patch.slice(rows, -1, width, 2 * width)),
            width,
        )
    places = np.argsort(packing.columns, kind="stable")[: packing.k]
    rows = take_last(patch, rows, length, places)
    if packing.correction is not None:
        table = np.ascontiguousarray(packing.correction.numpy().T)
        per_group = patch.op("Gather", patch.constant("correction_rows", table), indices)
        extra = take_last(patch, per_group, table.shape[1], places // packing.stride)
        rows = patch.op("Add", rows, extra)
    if packing.factor is not None:
        rows = patch.op("Mul", rows, patch.constant("channel_factors", packing.factor))
    return patch.convert(rows, dtype, form.dtype)


def _gather_blocks(patch: Patch, indices: ir.Value, packing: Packing) -> ir.Value:
    def matrix(role: str, tensor: ir.TensorProtocol | None) -> ir.Value | None:
        """A tied head stores its tensors in MatMulNBits' ranks."""
        if tensor is None:
            return None
        value = patch.constant(role, tensor)
        return (
            value if len(tensor.shape) == 2 else patch.reshape(value, [packing.n, tensor.size // packing.n])
        )

    inputs = [
        matrix("weight", packing.b),
        indices,
        matrix("scales", packing.scales),
        matrix("zero_points", packing.zero_points),
    ]
    node = gather_block_quantized.emit(patch, inputs, packing.form)
    patch.inherit(node)
    return node.outputs[0]
