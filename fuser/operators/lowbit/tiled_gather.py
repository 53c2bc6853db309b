"""ai.fuser TiledGather(W, indices): the rows of a tiled weight."""

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.formats.tiled import TileLayout
from fuser.graph.editing import Patch, data_type
from fuser.operators.checks import NodeValidator
from fuser.operators.lowbit.expansion.expander import Expander
from fuser.operators.lowbit.gather_block_quantized import INDEX_TYPES
from fuser.operators.lowbit.packed import ZERO_OUTSIDE, Packed, gives_zeros_outside
from fuser.operators.lowbit.tiled import FLOATS, members_of, read_layout, read_widths, tiled_form
from fuser.operators.operator import WeightOperator
from matchers.interface.ports import Ports
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact, dtype_numbered


def read(check: NodeValidator) -> tuple[Packed, ...]:
    check.arity(2)
    layout, widths = read_layout(check), read_widths(check)
    if len(widths) != 1:
        check.fail("attribute N", "one number of rows", widths)
    blob, indices = check.required(0, "W"), check.required(1, "indices")
    check.typed("indices", indices, INDEX_TYPES)
    if (number := check.integer("output_type", int(ir.DataType.FLOAT))) not in FLOATS:
        check.fail("attribute output_type", "1 (float32) or 10 (float16)", number)
    if (flag := check.integer(ZERO_OUTSIDE, 0)) not in (0, 1):
        check.fail(f"attribute {ZERO_OUTSIDE}", "0 or 1", flag)
    return members_of(
        check, layout, widths, tiled_form("gather", layout, ir.DataType(number), blob), indices, blob
    )


def emit(
    patch: Patch, weight: ir.Value, indices: ir.Value, layout: TileLayout, rows: int, dtype: str
) -> ir.Node:
    """An index that is out of range does what it did in the node that is replaced."""
    attributes = {**layout.attributes(), "N": [rows], "output_type": int(data_type(dtype))}
    attributes |= {ZERO_OUTSIDE: 1} if gives_zeros_outside(patch.anchor) else {}
    node = patch.node(OPERATOR.name, [weight, indices], attributes, domain=DOMAIN)
    # onnxruntime infers no type for this operator where the indices are a scalar, or of unknown rank.
    node.outputs[0].dtype = data_type(dtype)
    return node


def infer(call: Call) -> list[Fact]:
    indices, k = call.input(1).dims, call.attrs.get("K")
    dims = None if indices is None else (*indices, k if isinstance(k, int) and k >= 0 else None)
    return [Fact(dtype_numbered(call.attrs.get("output_type")), dims)]


OPERATOR = WeightOperator(
    DOMAIN,
    "TiledGather",
    infer,
    read,
    Expander.lookup,
    ports=Ports(indices={1: lambda node, _: next(iter(node.attributes.get_ints("N", ())), None)}),
)
