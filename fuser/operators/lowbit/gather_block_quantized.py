"""com.microsoft GatherBlockQuantized(data, indices, scales, zero_points?).

int4 and uint4 data hold one code per element and default to a zero point of 0. uint8 data holds
8 // bits codes per byte along its last axis, as do its zero points, which default to 2**(bits-1).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.formats import pack_bits
from fuser.graph.editing import Patch
from fuser.operators.checks import Dims, NodeValidator
from fuser.operators.lowbit.chains import Geometry, geometry
from fuser.operators.lowbit.expander import Expander
from fuser.operators.lowbit.packed import DTYPE_NAMES, Arrays, Packed, variable_parts
from fuser.operators.operator import MICROSOFT, WeightOperator
from fuser.targets.schema import Form
from matchers.graph.constants import elements, origin
from matchers.interface.ports import Ports, rows_of
from matchers.shapes import sizes
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact

INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


def read(check: NodeValidator) -> tuple[Packed, ...]:
    check.arity(4)
    data, indices = check.required(0, "data"), check.required(1, "indices")
    scales, zero_points = check.required(2, "scales"), check.optional(3)
    check.typed("indices", indices, INDEX_TYPES)
    dtype = check.typed("scales", scales, DTYPE_NAMES)
    table = geometry(check)
    if isinstance(table, str):
        obstacle: str | None = table
        bits, block_size, n, k = check.integer("bits", 4), check.integer("block_size", 128), 0, 0
    else:
        bits, block_size = check.bits(), check.block_size(128)
        n, k = table.dims[table.gather_axis], table.dims[table.quantize_axis]
        _check_shapes(check, table, bits, block_size)
        obstacle = None
        if (len(table.dims), table.gather_axis, table.quantize_axis) != (2, 0, 1):
            obstacle = "it does not gather the rows of a matrix with blocks along each row"
        if dtype is None:
            obstacle = "the type of its scales cannot be inferred"

    # MatMulNBits has no default of 0, so that of unsigned nibbles is spelled out.
    symmetric = zero_points is None and check.dtype(data) != ir.DataType.UINT4
    form = Form(
        op="gather",
        bits=bits,
        block_size=block_size,
        dtype=DTYPE_NAMES[dtype or ir.DataType.FLOAT],
        zero_point="none" if symmetric else "packed",
        partial_block=block_size > 0 and k % block_size != 0,
        # The zero points of a 4-bit type are one run of nibbles, so no row of them is padded.
        odd_blocks=block_size > 0 and -(-k // block_size) % 2 == 1 and check.dtype(data) == ir.DataType.UINT8,
        row_axis=check.has_rank_above(indices, 0),
        variable=variable_parts(
            b=origin(data), scales=origin(scales), zero_points=zero_points and origin(zero_points)
        ),
    )
    weight = (check.node, check.node.outputs[0], indices, form, k, n, data, _load)
    return (Packed(*weight, scales, zero_points, obstacle=obstacle),)


def _check_shapes(check: NodeValidator, table: Geometry, bits: int, block_size: int) -> None:
    data = check.required(0, "data")
    stored: Dims = check.dims(data) or ()
    check.shaped("data", data, stored)
    dims = list(table.dims)
    dims[table.quantize_axis] = -(-dims[table.quantize_axis] // block_size)
    check.shaped("scales", check.required(2, "scales"), dims)
    if (zero_points := check.optional(3)) is not None:
        check.typed("zero_points", zero_points, [table.stored_type])
        if table.stored_type == ir.DataType.UINT8:
            dims[-1] = -(-dims[-1] * bits // 8)
        check.shaped("zero_points", zero_points, dims)


def _load(packed: Packed) -> Arrays:
    n, blocks, form = packed.n, packed.blocks, packed.form
    rows = _as_bytes(elements(packed.b).reshape(n, -1))
    if spare := blocks * form.block_size * form.bits // 8 - rows.shape[1]:
        rows = np.pad(rows, [(0, 0), (0, spare)])
    zero_points = None
    if packed.zero_points is not None:
        zero_points = _as_bytes(elements(packed.zero_points).reshape(n, -1))
    elif form.zero_point == "packed":
        zero_points = np.zeros((n, -(-blocks // 2)), np.uint8)
    return Arrays(rows.reshape(n, blocks, -1), elements(packed.scales).reshape(n, blocks), zero_points, None)


def _as_bytes(rows: NDArray[Any]) -> NDArray[np.uint8]:
    """Unsigned packed codes. Signed codes and their zero points both move up by 8."""
    if rows.dtype == np.uint8:
        return rows
    shift = 8 if rows.dtype == ir.DataType.INT4.numpy() else 0
    return pack_bits((rows.astype(np.int8) + shift).view(np.uint8), 4)


def emit(patch: Patch, inputs: Sequence[ir.Value | None], form: Form) -> ir.Node:
    """Rows of a uint8 matrix, with blocks along each row."""
    attributes = {"bits": form.bits, "block_size": form.block_size, "gather_axis": 0, "quantize_axis": 1}
    return patch.node(OPERATOR.name, inputs, attributes, domain=MICROSOFT)


def infer(call: Call) -> list[Fact]:
    data, indices, dtype = call.input(0), call.input(1), call.input(2).dtype
    axis, bits = call.attrs.get("gather_axis", 0), call.attrs.get("bits", 4)
    if not data.dims or indices.dims is None or not -len(data.dims) <= axis < len(data.dims):
        return [Fact(dtype)]
    dims, axis = list(data.dims), axis % len(data.dims)
    if data.dtype in (ir.DataType.UINT8, None):
        # Bytes hold several codes each, along the last axis.
        dims[-1] = sizes.multiply(dims[-1], 8 // bits) if data.dtype else None
    return [Fact(dtype, (*dims[:axis], *indices.dims, *dims[axis + 1 :]))]


OPERATOR = WeightOperator(
    MICROSOFT,
    "GatherBlockQuantized",
    infer,
    read,
    Expander.lookup,
    ports=Ports(indices={1: rows_of(0, "gather_axis")}, scales=2),
)
