"""The table of any GatherBlockQuantized, whatever its rank and axes, as floats."""

import math

import numpy as np
import onnx_ir as ir

from fuser.graph.editing import Patch
from fuser.operators.lowbit.expansion.chains import dequantize_linear, fits_dequantize_linear, unpack
from fuser.operators.lowbit.geometry import Geometry
from fuser.operators.lowbit.packed import Packed
from matchers.graph.constants import fixed_array


def dequantize(patch: Patch, packed: Packed, table: Geometry, qdq: bool) -> ir.Value:
    form, axis = packed.form, table.quantize_axis
    grid = [*table.dims[:axis], packed.blocks, *table.dims[axis + 1 :]]
    codes, zeros = packed.b, packed.zero_points
    qdq = qdq and fits_dequantize_linear(packed)
    if table.stored_type == ir.DataType.UINT8:
        codes = unpack(patch, codes, [*table.dims[:-1], table.dims[-1] * form.bits // 8], form.bits)
        if zeros is None:
            zeros = patch.constant("zero_points", np.full(grid, 2 ** (form.bits - 1), np.uint8))
        else:
            zeros = unpack(
                patch, zeros, [*grid[:-1], -(-grid[-1] * form.bits // 8)], form.bits, keep=grid[-1]
            )
    elif not qdq:
        codes, zeros = _widened(patch, codes), None if zeros is None else _widened(patch, zeros)

    assert packed.scales is not None
    if qdq:
        return dequantize_linear(patch, codes, packed.scales, zeros, axis, form.block_size, math.prod(grid))
    groups = patch.constant("groups", np.arange(packed.k, dtype=np.int64) // form.block_size)
    weight = patch.cast(codes, packed.dtype)
    if zeros is not None:
        weight = patch.op(
            "Sub", weight, patch.op("Gather", patch.cast(zeros, packed.dtype), groups, axis=axis)
        )
    return patch.op("Mul", weight, patch.op("Gather", packed.scales, groups, axis=axis))


def _widened(patch: Patch, nibbles: ir.Value) -> ir.Value:
    """Before opset 21 no standard operator reads a 4-bit type."""
    array = fixed_array(nibbles)
    return nibbles if array is None else patch.constant("codes", array.astype(np.int8))
