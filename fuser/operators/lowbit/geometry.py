"""The table of a GatherBlockQuantized, of any rank."""

from dataclasses import dataclass

import onnx_ir as ir

from fuser.operators.checks import NodeValidator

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
