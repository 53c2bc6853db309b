"""ai.fuser TiledMatMulNBits(A, W, bias?), with one output for each weight in W."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from fuser.formats import ACCURACIES, DOMAIN
from fuser.formats.tiled import TileLayout
from fuser.graph.editing import Patch
from fuser.operators.checks import NodeValidator
from fuser.operators.lowbit.expansion.expander import Expander
from fuser.operators.lowbit.matmul_nbits import product_fact
from fuser.operators.lowbit.packed import Packed
from fuser.operators.lowbit.tiled import FLOATS, members_of, read_layout, read_widths, tiled_form
from fuser.operators.operator import WeightOperator
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact


def read(check: NodeValidator) -> tuple[Packed, ...]:
    layout, widths = read_layout(check), read_widths(check)
    check.arity(3, outputs=len(widths))
    a, blob, bias = check.required(0, "A"), check.required(1, "W"), check.optional(2)
    check.activations(a, layout.k)
    dtype = check.typed("A", a, FLOATS)
    if bias is not None:
        dtype = check.typed("bias", bias, [dtype] if dtype else FLOATS) or dtype
        check.shaped("bias", bias, [sum(widths)])
    accuracy = read_accuracy(check)
    form = replace(tiled_form("matmul", layout, dtype, blob), accuracy=accuracy, bias=bias is not None)
    members = members_of(check, layout, widths, form, a, blob)
    unknown = None if dtype else "the type of its activations cannot be inferred"
    return tuple(replace(member, bias=bias, obstacle=member.obstacle or unknown) for member in members)


def read_accuracy(check: NodeValidator) -> str:
    attr = check.node.attributes.get("accuracy")
    accuracy = "exact" if attr is None else attr.value
    if accuracy not in ACCURACIES:
        check.fail("attribute accuracy", "exact, int16 or int8", repr(accuracy))
    return str(accuracy)


def emit(
    patch: Patch, inputs: Sequence[ir.Value | None], layout: TileLayout, widths: Sequence[int], accuracy: str
) -> ir.Node:
    attributes = {**layout.attributes(), "N": list(widths), "accuracy": accuracy}
    return patch.node(OPERATOR.name, inputs, attributes, domain=DOMAIN, outputs=len(widths))


def infer(call: Call) -> list[Fact]:
    return [product_fact(call, call.input(0).dtype, n) for n in call.attrs["N"]]


OPERATOR = WeightOperator(DOMAIN, "TiledMatMulNBits", infer, read, Expander.product)
