"""A constant weight as DequantizeLinear's own operands: (u)int4 or (u)int8 codes, signed where symmetric."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.formats import pack_bits, unpack_bits
from fuser.graph.editing import Patch
from fuser.operators.lowbit.expansion.chains import dequantize_linear, fits_dequantize_linear, working_type
from fuser.operators.lowbit.packed import Packed, spooled
from fuser.storage.spool import Spool
from matchers.graph.constants import elements

_CODE_TYPES = {
    (4, True): ir.DataType.INT4,
    (4, False): ir.DataType.UINT4,
    (8, True): ir.DataType.INT8,
    (8, False): ir.DataType.UINT8,
}


@dataclass(frozen=True)
class QdqOperands:
    codes: ir.Value
    scales: ir.Value
    zero_points: ir.Value | None
    block_axis: int
    dtype: ir.DataType
    order: ir.Value | None
    """The columns of the activations, in the order of a weight that was sorted by its g_idx."""


def suits(packed: Packed) -> bool:
    """Opset 21 has no 2-bit type, so 2-bit codes stay in their bytes rather than double in size."""
    form = packed.form
    if not packed.plain or form.variable or form.bits == 2 or not fits_dequantize_linear(packed):
        return False
    if packed.g_idx is None:
        return True
    groups = np.sort(elements(packed.g_idx)[: packed.k])
    return np.array_equal(groups, np.arange(packed.k) // form.block_size)


def store(patch: Patch, spool: Spool, packed: Packed, block_axis: int) -> QdqOperands:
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

    dtype = working_type(packed, scales)
    return QdqOperands(
        codes=integers("codes", codes),
        scales=patch.constant("scales", spooled(spool, laid_out(scales.astype(dtype.numpy())))),
        zero_points=None if zeros is None else integers("zero_points", zeros),
        block_axis=block_axis,
        dtype=dtype,
        order=None if order is None else patch.constant("order", order.astype(np.int64)),
    )


def dequantize(patch: Patch, packed: Packed, stored: QdqOperands) -> ir.Value:
    operands = (stored.codes, stored.scales, stored.zero_points)
    weight = dequantize_linear(
        patch, *operands, stored.block_axis, packed.form.block_size, packed.n * packed.blocks
    )
    return weight if stored.dtype == packed.dtype else patch.cast(weight, packed.dtype)
