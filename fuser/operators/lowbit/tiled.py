"""Our own TiledMatMulNBits(A, W, bias?) and TiledGather(W, indices)."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import onnx_ir as ir

from fuser.errors import FuserError
from fuser.formats import ACCURACIES
from fuser.formats.tiled import TileLayout
from fuser.operators.checks import Checker
from fuser.operators.lowbit.gather_block_quantized import INDEX_TYPES
from fuser.operators.lowbit.packed import DTYPE_NAMES, Arrays, Packed
from fuser.targets.forms import PARTS, Form
from matchers.graph.constants import constant_tensor, elements
from matchers.graph.naming import describe

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def read_tiled_matmul(check: Checker) -> tuple[Packed, ...]:
    layout, widths = _layout(check), _widths(check)
    check.arity(3, outputs=len(widths))
    a, blob, bias = check.required(0, "A"), check.required(1, "W"), check.optional(2)
    check.activations(a, layout.k)
    dtype = check.typed("A", a, _FLOATS)
    if bias is not None:
        dtype = check.typed("bias", bias, [dtype] if dtype else _FLOATS) or dtype
        check.shaped("bias", bias, [sum(widths)])
    attr = check.node.attributes.get("accuracy")
    accuracy = "exact" if attr is None else attr.value
    if accuracy not in ACCURACIES:
        check.fail("attribute accuracy", "exact, int16 or int8", repr(accuracy))
    form = replace(_form("matmul", layout, dtype, blob), accuracy=accuracy, bias=bias is not None)
    members = _members(check, layout, widths, form, a, blob)
    unknown = None if dtype else "the type of its activations cannot be inferred"
    return tuple(replace(member, bias=bias, obstacle=member.obstacle or unknown) for member in members)


def read_tiled_gather(check: Checker) -> tuple[Packed, ...]:
    check.arity(2)
    layout, widths = _layout(check), _widths(check)
    if len(widths) != 1:
        check.fail("attribute N", "one number of rows", widths)
    blob, indices = check.required(0, "W"), check.required(1, "indices")
    check.typed("indices", indices, INDEX_TYPES)
    if (number := check.integer("output_type", int(ir.DataType.FLOAT))) not in _FLOATS:
        check.fail("attribute output_type", "1 (float32) or 10 (float16)", number)
    return _members(check, layout, widths, _form("gather", layout, ir.DataType(number), blob), indices, blob)


def _layout(check: Checker) -> TileLayout:
    attributes = {name: attr.value for name, attr in check.node.attributes.items()}
    listed = {name: list(value) if isinstance(value, tuple) else value for name, value in attributes.items()}
    try:
        return TileLayout.from_attributes(listed)
    except FuserError as error:
        raise FuserError(f"{describe(check.node)}: {error}") from None


def _widths(check: Checker) -> list[int]:
    attr = check.node.attributes.get("N")
    if attr is None or attr.type != ir.AttributeType.INTS or min(attr.value or [0]) < 1:
        check.fail(
            "attribute N", "a list of sizes of 1 or more", "none" if attr is None else repr(attr.value)
        )
    return list(attr.as_ints())


def _form(op: str, layout: TileLayout, dtype: ir.DataType | None, blob: ir.Value) -> Form:
    return Form(
        op=op,
        bits=layout.bits,
        block_size=layout.block_size,
        dtype=DTYPE_NAMES[dtype or ir.DataType.FLOAT],
        zero_point=layout.zero_point,
        partial_block=layout.k % layout.block_size != 0,
        variable=frozenset(PARTS if constant_tensor(blob) is None else ()),
    )


def _members(
    check: Checker, layout: TileLayout, widths: list[int], form: Form, source: ir.Value, blob: ir.Value
) -> tuple[Packed, ...]:
    """The blob holds the outputs' weights one after another, each padded to whole tiles."""
    starts = [0, *accumulate(layout.nbytes(n) for n in widths)]
    columns = [0, *accumulate(widths)]
    check.typed("W", blob, [ir.DataType.UINT8])
    check.shaped("W", blob, [starts[-1]])
    return tuple(
        Packed(
            node=check.node,
            output=output,
            input=source,
            form=form,
            k=layout.k,
            n=widths[place],
            stored=(blob,),
            b=blob,
            load=partial(_load, layout, starts[place]),
            obstacle="its tiled weight is not constant" if form.variable else None,
            first_column=columns[place],
        )
        for place, output in enumerate(check.node.outputs)
    )


def _load(layout: TileLayout, start: int, packed: Packed) -> Arrays:
    blob = elements(packed.b)[start : start + layout.nbytes(packed.n)]
    return Arrays(*layout.unpack(blob, packed.n), None)
