"""Rows of a packed weight: indices [...] -> [..., K]."""

import numpy as np
import onnx_ir as ir

from fuser.bitpack import unpack_bits
from fuser.editing import Patch, data_type
from fuser.fitting.packing import Packing
from fuser.kernels.tiled import DOMAIN
from fuser.rewriting.shapes import regroup, take_last


def look_up(patch: Patch, indices: ir.Value, rank: int | None, packing: Packing) -> ir.Value:
    form, width = packing.form, len(packing.columns)
    b = patch.constant("weight", packing.b)
    if packing.layout is not None:
        attributes = {
            **packing.layout.attributes(),
            "N": [packing.n],
            "output_type": int(data_type(form.dtype)),
        }
        node = patch.node("TiledGather", [b, indices], attributes, domain=DOMAIN)
        patch.inherit(node)
        rows, length = node.outputs[0], packing.node_k
    else:
        rows, length = _gather_blocks(patch, b, indices, rank, packing), packing.blocks * form.block_size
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
        table = patch.constant("correction_rows", np.ascontiguousarray(packing.correction.numpy().T))
        extra = take_last(
            patch,
            patch.op("Gather", table, indices),
            table.const_value.shape.numpy()[1],
            places // packing.stride,
        )
        rows = patch.op("Add", rows, extra)
    return patch.convert(rows, dtype, form.dtype)


def _gather_blocks(
    patch: Patch, b: ir.Value, indices: ir.Value, rank: int | None, packing: Packing
) -> ir.Value:
    assert packing.scales is not None
    form, stored_zeros = packing.form, packing.zero_points
    scales = patch.constant("scales", packing.scales)
    zeros: ir.Value | None = None
    tied = len(packing.b.shape) == 3
    if tied:
        # The head's B is read as it is, since onnxruntime would fold a Reshape of it into a second copy.
        # Each block is then a row of its own, with its zero point in a byte of its own.
        scales = patch.reshape(scales, [packing.n, packing.blocks, 1])
        if stored_zeros is not None:
            unpacked = unpack_bits(stored_zeros.numpy().reshape(packing.n, -1), form.bits)
            zeros = patch.constant("zero_points", np.ascontiguousarray(unpacked[:, : packing.blocks, None]))
    elif stored_zeros is not None:
        zeros = patch.constant("zero_points", stored_zeros)
    attributes = {
        "bits": form.bits,
        "block_size": form.block_size,
        "gather_axis": 0,
        "quantize_axis": 1 + tied,
    }
    node = patch.node("GatherBlockQuantized", [b, indices, scales, zeros], attributes, domain="com.microsoft")
    patch.inherit(node)
    if not tied:
        return node.outputs[0]
    return regroup(
        patch, node.outputs[0], None if rank is None else rank + 2, 2, [packing.blocks * form.block_size]
    )
