"""ai.fuser Rotary(X, cos, sin) -> Y"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Patch
from fuser.operators.layer import Layer, Results, setting, without_defaults
from fuser.operators.operator import LayerOperator, like_input
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact
from matchers.shapes.moves import TO_THE_END
from matchers.shapes.sizes import Dim


class Pairing(NamedTuple):
    width: int
    """The first so many features are rotated."""
    interleaved: bool


def emit(
    patch: Patch, x: ir.Value, cos: ir.Value, sin: ir.Value, pairing: Pairing, *, broadcast: bool = False
) -> ir.Node:
    """With `broadcast`, x may be 1 on an axis on which the tables are longer."""
    flags = {"interleaved": int(pairing.interleaved), "broadcast": int(broadcast)}
    attrs = without_defaults(dict.fromkeys(flags, 0), width=pairing.width, **flags)
    return patch.node(OPERATOR.name, [x, cos, sin], attrs, domain=DOMAIN)


def read(node: ir.Node) -> Pairing:
    return Pairing(setting(node, "width"), bool(setting(node, "interleaved", 0)))


def infer(call: Call) -> list[Fact]:
    # The tables tell how long the inputs that they come from have to be.
    shapes = [call.input(index).dims for index in range(3)]
    rows = call.broadcast(*((dims or ())[:-1] for dims in shapes))
    if call.attrs.get("broadcast"):
        return [Fact(call.input(0).dtype, (*rows, call.dims()[-1]) if all(shapes) else None)]
    for own, met in zip((shapes[0] or ())[:-1], rows, strict=False):
        call.same(own, met)
    return like_input(call)


def rotated(
    patch: Patch, x: ir.Value, features: Dim, tables: list[ir.Value], entries: int, pairing: Pairing
) -> ir.Value:
    """In standard operators. All is float32, and the tables' last axis is `entries` long."""
    half, places = pairing.width // 2, np.arange(pairing.width)
    part = x if features == pairing.width else patch.slice(x, -1, 0, pairing.width)
    if pairing.interleaved:
        if entries == half:
            tables = [
                patch.op("Gather", table, patch.ints((places // 2).tolist()), axis=-1) for table in tables
            ]
        swapped = patch.op("Gather", part, patch.ints((places ^ 1).tolist()), axis=-1)
        partners = patch.op(
            "Mul", swapped, patch.constant("signs", np.tile(np.array([-1, 1], np.float32), half))
        )
    else:
        if entries == half:
            tables = [patch.op("Concat", table, table, axis=-1) for table in tables]
        second = patch.op("Neg", patch.slice(part, -1, half, pairing.width))
        partners = patch.op("Concat", second, patch.slice(part, -1, 0, half), axis=-1)
    y = patch.op("Add", patch.op("Mul", part, tables[0]), patch.op("Mul", partners, tables[1]))
    return y if part is x else patch.op("Concat", y, patch.slice(x, -1, pairing.width, TO_THE_END), axis=-1)


def expand(layer: Layer) -> Results:
    x, *tables = map(layer.wide, range(3))
    return [layer.narrow(rotated(layer.patch, x, layer.dims(0)[-1], tables, layer.size(1), read(layer.node)))]


OPERATOR = LayerOperator(DOMAIN, "Rotary", infer, "rotary", expand)
