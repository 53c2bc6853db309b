"""Rows of a packed weight: indices [...] -> [..., K]."""

import numpy as np
import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.axes import take_last
from fuser.graph.editing import Patch, data_type
from fuser.passes.weights.fitting.packing import Packing


def look_up(patch: Patch, indices: ir.Value, packing: Packing) -> ir.Value:
    form, width = packing.form, len(packing.columns)
    if packing.layout is not None:
        attributes = {
            **packing.layout.attributes(),
            "N": [packing.n],
            "output_type": int(data_type(form.dtype)),
        }
        node = patch.node(
            "TiledGather", [patch.constant("weight", packing.b), indices], attributes, domain=DOMAIN
        )
        patch.inherit(node)
        rows, length = node.outputs[0], packing.node_k
        # onnxruntime infers no type for this operator where the indices are a scalar, or of unknown rank.
        rows.dtype = data_type(form.dtype)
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

    form = packing.form
    inputs = [
        matrix("weight", packing.b),
        indices,
        matrix("scales", packing.scales),
        matrix("zero_points", packing.zero_points),
    ]
    attributes = {"bits": form.bits, "block_size": form.block_size, "gather_axis": 0, "quantize_axis": 1}
    node = patch.node("GatherBlockQuantized", inputs, attributes, domain="com.microsoft")
    patch.inherit(node)
    return node.outputs[0]
