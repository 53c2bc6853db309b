"""The chains that stand for a low-bit weight.

    B -> Reshape -> mask and shift -> Concat -> Reshape -> Cast -> Sub -> Mul -> Reshape -> Slice

That one reads no value, so it also serves weights that are graph inputs. With a codebook, a Gather of its
levels stands for the Sub. In the qdq style one DequantizeLinear stands for Cast, Sub and Mul wherever it can,
and a constant weight is stored as its own operands: (u)int4 or (u)int8 codes, signed where symmetric.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.formats import pack_bits, unpack_bits
from fuser.graph.editing import Patch
from fuser.operators.checks import NodeValidator
from fuser.operators.lowbit.packed import Packed, spooled
from fuser.storage.spool import Spool
from matchers.graph.constants import elements, fixed_array

_BITWISE_OPSET = 18
_CODE_TYPES = {
    (4, True): ir.DataType.INT4,
    (4, False): ir.DataType.UINT4,
    (8, True): ir.DataType.INT8,
    (8, False): ir.DataType.UINT8,
}
_NIBBLES = (ir.DataType.INT4, ir.DataType.UINT4)
_FLOAT_CODES = (
    *(ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT8E4M3FNUZ, ir.DataType.FLOAT8E5M2),
    *(ir.DataType.FLOAT8E5M2FNUZ, ir.DataType.FLOAT4E2M1),
)


@dataclass(frozen=True)
class Operands:
    """Values in MatMulNBits' layouts, of any rank, or in DequantizeLinear's."""

    b: ir.Value
    scales: ir.Value
    zero_points: ir.Value | None
    dtype: ir.DataType
    """Of the scales."""
    order: ir.Value | None = None
    """The columns of the activations, in the order of a weight that was sorted by its g_idx."""


def store(patch: Patch, spool: Spool, packed: Packed) -> Operands:
    b, scales, zeros, _ = packed.arrays()
    dtype = _working_type(packed, scales)
    if zeros is not None and packed.form.zero_point == "float":
        zeros = zeros.astype(dtype.numpy())
    return Operands(
        patch.constant("packed", spooled(spool, b)),
        patch.constant("scales", spooled(spool, scales.astype(dtype.numpy()))),
        None if zeros is None else patch.constant("zero_points", spooled(spool, zeros)),
        dtype,
    )


def _working_type(packed: Packed, scales: NDArray[Any]) -> ir.DataType:
    """A tiled weight may hold its scales in another type than its activations'. The wider loses nothing."""
    if packed.codebook is not None:
        return ir.DataType.FLOAT
    return max(packed.dtype, ir.DataType.from_numpy(scales.dtype), key=lambda dtype: dtype.itemsize)


def dequantize(patch: Patch, packed: Packed, operands: Operands, qdq: bool) -> ir.Value:
    """The weight as [n, k] floats."""
    form, n, blocks, dtype = packed.form, packed.n, packed.blocks, operands.dtype
    padded = blocks * form.block_size
    codes = unpack(patch, operands.b, [n, padded * form.bits // 8], form.bits)
    zeros = operands.zero_points
    if zeros is not None and form.zero_point == "packed":
        zeros = unpack(patch, zeros, [n, -(-blocks * form.bits // 8)], form.bits, keep=blocks)

    def cut(value: ir.Value) -> ir.Value:
        return value if padded == packed.k else patch.slice(value, 1, 0, packed.k)

    def affine(codes: ir.Value, scales: ir.Value, zeros: ir.Value | None) -> ir.Value:
        if packed.codebook is not None:
            return patch.op("Mul", look_up(patch, packed, codes), scales)
        if zeros is None:
            zeros = patch.constant("zero_point", np.array(2 ** (form.bits - 1), dtype.numpy()))
        elif form.zero_point == "packed":
            zeros = patch.cast(zeros, dtype)
        return patch.op("Mul", patch.op("Sub", patch.cast(codes, dtype), zeros), scales)

    if packed.g_idx is not None:
        groups = packed.g_idx if padded == packed.k else patch.slice(packed.g_idx, 0, 0, packed.k)

        def per_column(value: ir.Value) -> ir.Value:
            return patch.op("Gather", patch.reshape(value, [n, blocks]), groups, axis=1)

        weight = affine(cut(codes), per_column(operands.scales), None if zeros is None else per_column(zeros))
    elif qdq and fits_dequantize_linear(packed):
        if zeros is None:
            zeros = patch.constant("zero_points", np.full((n, blocks), 2 ** (form.bits - 1), np.uint8))
        scales = patch.reshape(operands.scales, [n, blocks])
        weight = cut(dequantize_linear(patch, codes, scales, zeros, 1, form.block_size, n * blocks))
    else:
        weight = affine(
            patch.reshape(codes, [n, blocks, form.block_size]),
            patch.reshape(operands.scales, [n, blocks, 1]),
            None if zeros is None else patch.reshape(zeros, [n, blocks, 1]),
        )
        weight = cut(patch.reshape(weight, [n, padded]))
    return weight if dtype == packed.dtype else patch.cast(weight, packed.dtype)


def named(patch: Patch, packed: Packed, value: ir.Value) -> ir.Value:
    """The node that gives the first output keeps the old node's name."""
    if (node := value.producer()) is not None and packed.output is packed.node.outputs[0]:
        patch.inherit(node)
    return value


def look_up(patch: Patch, packed: Packed, codes: ir.Value) -> ir.Value:
    """The codebook's levels, in float32."""
    levels = patch.constant("levels", np.array(packed.codebook, np.float32))
    return patch.op("Gather", levels, patch.cast(codes, ir.DataType.INT32))


def fits_dequantize_linear(packed: Packed) -> bool:
    return packed.form.zero_point != "float" and packed.form.dtype != "float64" and packed.codebook is None


def dequantize_linear(
    patch: Patch, codes: ir.Value, scales: ir.Value, zeros: ir.Value | None, axis: int, block: int, count: int
) -> ir.Value:
    """`count` is the number of scales. A single one is written per tensor, which all runtimes take."""
    if count > 1:
        return patch.op("DequantizeLinear", codes, scales, zeros, axis=axis, block_size=block)
    if zeros is not None:
        # onnxruntime cannot reshape a 4-bit type.
        stored = fixed_array(zeros)
        zeros = (
            patch.reshape(zeros, [1]) if stored is None else patch.constant("zero_point", stored.reshape(1))
        )
    return patch.op("DequantizeLinear", codes, patch.reshape(scales, [1]), zeros)


def unpack(
    patch: Patch,
    value: ir.Value,
    shape: Sequence[int],
    bits: int,
    keep: int | None = None,
    *,
    high_first: bool = False,
) -> ir.Value:
    """Bytes of `shape` as one uint8 per code, by default lowest bits first. `keep` cuts the last axis."""
    if bits == 8:
        return patch.reshape(value, shape)
    column, shifts = patch.reshape(value, [*shape, 1]), range(0, 8, bits)
    bitwise = patch.opset >= _BITWISE_OPSET
    # Div takes uint8 only from opset 14, and in few runtimes.
    word = np.uint8 if bitwise else np.int32
    column = column if bitwise else patch.cast(column, ir.DataType.INT32)

    def number(role: str, value: int) -> ir.Value:
        return patch.constant(role, np.array(value, word))

    def down(shift: int) -> ir.Value:
        if bitwise:
            return patch.op("BitShift", column, number("shift", shift), direction="RIGHT")
        return patch.op("Div", column, number("divisor", 2**shift))

    low_op, limit = (
        ("BitwiseAnd", number("mask", 2**bits - 1)) if bitwise else ("Mod", number("modulus", 2**bits))
    )
    parts = [down(shift) if shift else column for shift in shifts]
    parts[:-1] = [patch.op(low_op, part, limit) for part in parts[:-1]]
    parts = parts[::-1] if high_first else parts
    width = shape[-1] * len(shifts)
    codes = patch.reshape(patch.op("Concat", *parts, axis=len(shape)), [*shape[:-1], width])
    codes = codes if keep in (None, width) else patch.slice(codes, len(shape) - 1, 0, keep or 0)
    return codes if bitwise else patch.cast(codes, ir.DataType.UINT8)


def has_typed_codes(packed: Packed) -> bool:
    """Opset 21 has no 2-bit type, so 2-bit codes stay in their bytes rather than double in size."""
    form = packed.form
    if not packed.plain or form.variable or form.bits == 2 or not fits_dequantize_linear(packed):
        return False
    if packed.g_idx is None:
        return True
    groups = np.sort(elements(packed.g_idx)[: packed.k])
    return np.array_equal(groups, np.arange(packed.k) // form.block_size)


def store_typed(patch: Patch, spool: Spool, packed: Packed, block_axis: int) -> Operands:
    """Store the weight as [k, n] if `block_axis` is 0, and as [n, k] if it is 1."""
    b, scales, zero_points, g_idx = packed.arrays()
    bits, middle = packed.form.bits, 2 ** (packed.form.bits - 1)
    codes = unpack_bits(b.reshape(packed.n, -1), bits)[:, : packed.k]
    order = None
    if g_idx is not None and (np.diff(g_idx) < 0).any():
        order = np.argsort(g_idx, kind="stable")
        codes = codes[:, order]
    zeros = None if zero_points is None else unpack_bits(zero_points, bits)[:, : packed.blocks]
    if signed := zeros is None or bool((zeros == middle).all()):
        # In two's complement, subtracting the middle code flips the top bit.
        codes ^= middle
        zeros = None

    def laid_out(rows: NDArray[Any]) -> NDArray[Any]:
        return rows if block_axis == 1 else rows.T

    def integers(role: str, rows: NDArray[np.uint8]) -> ir.Value:
        matrix = laid_out(rows)
        raw = pack_bits(matrix.reshape(-1), bits)
        return patch.constant(role, spool.add(raw, _CODE_TYPES[bits, signed], matrix.shape))

    dtype = _working_type(packed, scales)
    return Operands(
        b=integers("codes", codes),
        scales=patch.constant("scales", spooled(spool, laid_out(scales.astype(dtype.numpy())))),
        zero_points=None if zeros is None else integers("zero_points", zeros),
        dtype=dtype,
        order=None if order is None else patch.constant("order", order.astype(np.int64)),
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
    gather_axis = check.integer("gather_axis", 0, within=range(-rank, rank)) % rank
    quantize_axis = check.integer("quantize_axis", 1, within=range(-rank, rank)) % rank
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


def dequantize_table(patch: Patch, packed: Packed, table: Geometry, qdq: bool) -> ir.Value:
    """That of any GatherBlockQuantized, whatever its rank and axes, as floats."""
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
