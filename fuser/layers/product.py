"""ai.fuser TiledLayerMatMul(A, W, bias?, gain?, shift?, residual?): a product and its neighbours.

    [Norm] -> TiledMatMulNBits -> [Activation] -> [Add]

It is made last, and taken apart again first, so no other pass has to know it.
"""

from dataclasses import dataclass

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Patch
from fuser.layers.activation import operator as activation
from fuser.layers.norm import operator as norm
from fuser.operators.layer import Layer, Results, Unreadable
from fuser.operators.lowbit import tiled
from fuser.operators.operator import CompositeOperator
from matchers.graph.ops import operand
from matchers.layers.activation.curves import Curve
from matchers.layers.norm.moments import Divisor
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact

_OF_THE_NORM, _OF_THE_ACTIVATION = ("epsilon", "offset", "floor"), ("function", "alpha")


@dataclass(frozen=True)
class Parts:
    product: ir.Node
    norm: ir.Node | None = None
    activation: ir.Node | None = None
    add: ir.Node | None = None

    @property
    def nodes(self) -> list[ir.Node]:
        return [node for node in (self.norm, self.product, self.activation, self.add) if node is not None]


def emit(patch: Patch, parts: Parts) -> ir.Node:
    product, before, after, add = parts.product, parts.norm, parts.activation, parts.add
    inputs = [operand(before or product, 0), operand(product, 1), operand(product, 2), None, None, None]
    attrs: dict[str, object] = dict(product.attributes)
    if before is not None:
        inputs[3:5] = operand(before, 1), operand(before, 2)
        attrs["norm"] = "layer" if norm.read(before).centred else "rms"
        attrs |= {name: before.attributes[name] for name in _OF_THE_NORM if name in before.attributes}
    if after is not None:
        attrs |= {name: after.attributes[name] for name in _OF_THE_ACTIVATION if name in after.attributes}
        if "halves" in after.attributes:
            attrs["N"] = [product.attributes["N"].as_ints()[0] // 2] * 2
        if "halves" in after.attributes or operand(after, 1) is not None:
            attrs["gated"] = 1
    if add is not None:
        inputs[5] = add.inputs[add.inputs[0] is (after or product).outputs[0]]
    return patch.node(OPERATOR.name, inputs, attrs, domain=DOMAIN, outputs=len(parts.nodes[-1].outputs))


def infer(call: Call) -> list[Fact]:
    return tiled.infer_matmul(call)[: 1 if call.attrs.get("gated") else None]


def separate(layer: Layer) -> Results:
    patch, node, x = layer.patch, layer.node, layer.input(0)
    kind, function = layer.setting("norm", "none"), layer.setting("function", "none")
    gated, widths = layer.setting("gated", 0), layer.setting("N")
    fits = isinstance(widths, list | tuple) and len(widths) == len(node.outputs) + gated
    if kind not in ("none", "rms", "layer") or not fits:
        raise Unreadable("its norm is unknown, or its attribute N does not fit its outputs")
    if (gated and function == "none") or (len(node.outputs) > 1 and (gated or layer.optional(5))):
        raise Unreadable("it has a gate without a function, or several outputs beside a gate or a residual")
    if kind != "none":
        divisor = Divisor(kind == "layer", *(layer.setting(name, 0.0) for name in _OF_THE_NORM))
        (x,) = norm.emit(patch, [x, layer.optional(3), layer.optional(4)], divisor).outputs
    own = (*_OF_THE_NORM, *_OF_THE_ACTIVATION, "norm", "gated")
    attrs = {name: attr for name, attr in node.attributes.items() if name not in own}
    inputs = [x, layer.input(1), layer.optional(2)]
    product = patch.node(tiled.MATMUL.name, inputs, attrs, domain=DOMAIN, outputs=len(widths))
    patch.inherit(product)
    results = list(product.outputs)
    if function != "none":
        curve = Curve(function, layer.setting("alpha", 1.0))
        groups = [(results[0], results[1])] if gated else [(y, None) for y in results]
        results = [activation.emit(patch, curve, gate, up).outputs[0] for gate, up in groups]
    return results if layer.optional(5) is None else [patch.op("Add", results[0], layer.input(5))]


OPERATOR = CompositeOperator(DOMAIN, "TiledLayerMatMul", infer, separate)
