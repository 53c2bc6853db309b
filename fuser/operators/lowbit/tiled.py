"""What our operators with a tiled weight share."""

from functools import partial
from itertools import accumulate

import onnx_ir as ir

from fuser.errors import FuserError
from fuser.formats.tiled import TileLayout
from fuser.operators.checks import NodeValidator
from fuser.operators.lowbit.packed import DTYPE_NAMES, Arrays, Packed
from fuser.targets.forms import PARTS, Form
from matchers.graph.constants import constant_tensor, elements
from matchers.graph.naming import describe

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def read_layout(check: NodeValidator) -> TileLayout:
    attributes = {name: attr.value for name, attr in check.node.attributes.items()}
    listed = {name: list(value) if isinstance(value, tuple) else value for name, value in attributes.items()}
    try:
        return TileLayout.from_attributes(listed)
    except FuserError as error:
        raise FuserError(f"{describe(check.node)}: {error}") from None


def read_widths(check: NodeValidator) -> list[int]:
    attr = check.node.attributes.get("N")
    if attr is None or attr.type != ir.AttributeType.INTS or min(attr.value or [0]) < 1:
        check.fail(
            "attribute N", "a list of sizes of 1 or more", "none" if attr is None else repr(attr.value)
        )
    return list(attr.as_ints())


def tiled_form(op: str, layout: TileLayout, dtype: ir.DataType | None, blob: ir.Value) -> Form:
    return Form(
        op=op,
        bits=layout.bits,
        block_size=layout.block_size,
        dtype=DTYPE_NAMES[dtype or ir.DataType.FLOAT],
        zero_point=layout.zero_point,
        partial_block=layout.k % layout.block_size != 0,
        odd_blocks=-(-layout.k // layout.block_size) % 2 == 1,
        variable=frozenset(PARTS if constant_tensor(blob) is None else ()),
    )


def members_of(
    check: NodeValidator, layout: TileLayout, widths: list[int], form: Form, source: ir.Value, blob: ir.Value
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
            codebook=layout.codebook,
        )
        for place, output in enumerate(check.node.outputs)
    )


def _load(layout: TileLayout, start: int, packed: Packed) -> Arrays:
    blob = elements(packed.b)[start : start + layout.nbytes(packed.n)]
    return Arrays(*layout.unpack(blob, packed.n), None)
