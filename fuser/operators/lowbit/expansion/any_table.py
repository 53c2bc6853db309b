"""The table of any GatherBlockQuantized, whatever its rank and axes, and that table as floats."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fuser.graph.editing import Patch
from fuser.operators.checks import NodeValidator
from fuser.operators.lowbit.expansion.chains import dequantize_linear, fits_dequantize_linear, unpack
from fuser.operators.lowbit.packed import Packed
from matchers.graph.constants import fixed_array

_NIBBLES = (ir.DataType.INT4, ir.DataType.UINT4)
_FLOAT_CODES = (
    *(ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT8E4M3FNUZ, ir.DataType.FLOAT8E5M2),
    *(ir.DataType.FLOAT8E5M2FNUZ, ir.DataType.FLOAT4E2M1),
)


@dataclass(frozen=True)
class Geometry:
    """Any table of integer codes, plain or not. `dims` counts codes, not bytes; axes are not negative."""

    stored_type: ir.DataType
    dims: tuple[int, ...]
    gather_axis: int
    quantize_axis: int


def geometry(check: NodeValidator) -> Geometry | str:
    """The node's table, or why it cannot be described."""
    data = check.required(0, "data")
    stored_type = check.typed("data", data, [ir.DataType.UINT8, *_NIBBLES, *_FLOAT_CODES])
    known = check.dims(data)
    if stored_type in _FLOAT_CODES:
        return "its codes are floats"
    if stored_type is None or known is None or None in known:
        return "the type or shape of its data cannot be inferred"
    dims = [dim or 0 for dim in known]
    if not dims or 0 in dims:
        return "its data is empty or a scalar"
    rank = len(dims)
    gather_axis = _axis(check, "gather_axis", 0, rank)
    quantize_axis = _axis(check, "quantize_axis", 1, rank)
    bits = check.bits()
    if stored_type == ir.DataType.UINT8:
        dims[-1] *= 8 // bits
        if gather_axis != 0:
            check.fail("attribute gather_axis", "0 for uint8 data", gather_axis)
        if bits < 8 and quantize_axis != rank - 1:
            return "its codes are packed along one axis and blocked along another"
    elif bits != 4:
        check.fail("attribute bits", f"4 for {stored_type.name.lower()} data", bits)
    return Geometry(stored_type, tuple(dims), gather_axis, quantize_axis)


def _axis(check: NodeValidator, name: str, default: int, rank: int) -> int:
    if not -rank <= (axis := check.integer(name, default)) < rank:
        check.fail(f"attribute {name}", f"{-rank} to {rank - 1}", axis)
    return axis % rank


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
