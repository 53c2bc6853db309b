"""ai.fuser Activation(X, up?) -> Y

Its stock forms are ONNX's Gelu and Swish, and onnxruntime's Gelu, BiasGelu, FastGelu and QuickGelu.
"""

import math

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Patch
from fuser.operators.layer import Layer, Results, Unreadable, setting, without_defaults
from fuser.operators.operator import MICROSOFT, LayerOperator, like_input
from fuser.targets import Profile
from matchers.layers.activation.curves import NAMES, Curve
from matchers.shapes import sizes
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact

_STOCK_CURVES = {
    (MICROSOFT, "QuickGelu"): Curve("silu", 1.702),
    (MICROSOFT, "Gelu"): Curve("gelu"),
    (MICROSOFT, "FastGelu"): Curve("gelu_tanh"),
    (MICROSOFT, "BiasGelu"): Curve("gelu"),
    ("", "Gelu"): Curve("gelu"),
    ("", "Swish"): Curve("silu"),
}
"""Unless a node's attributes say otherwise."""
_WRITTEN = {"silu": "QuickGelu", "gelu": "Gelu", "gelu_tanh": "FastGelu"}


def emit(patch: Patch, curve: Curve, x: ir.Value, up: ir.Value | None = None, halves: int = 0) -> ir.Node:
    attrs = without_defaults(
        {"alpha": 1.0, "halves": 0}, function=curve.name, alpha=curve.alpha, halves=halves
    )
    return patch.node(OPERATOR.name, [x, up], attrs, domain=DOMAIN)


def is_ungated(node: ir.Node) -> bool:
    """Whether it is a node of ours that only applies its function."""
    return OPERATOR.describes(node) and len(node.inputs) == 1 and "halves" not in node.attributes


def read(node: ir.Node) -> Curve:
    if (name := setting(node, "function")) not in NAMES:
        raise Unreadable(f"its function {name!r} is unknown")
    return Curve(name, setting(node, "alpha", 1.0))


def infer(call: Call) -> list[Fact]:
    if not call.attrs.get("halves"):
        return like_input(call)
    return [Fact(call.input(0).dtype, (*call.dims()[:-1], sizes.quotient(call.dims()[-1], 2)))]


def _gate_and_up(layer: Layer) -> tuple[ir.Value, ir.Value | None]:
    if not (halves := layer.setting("halves", 0)):
        return layer.input(0), layer.optional(1)
    first, second = layer.patch.split(layer.input(0), [layer.size(0) // 2] * 2)
    return (first, second) if halves == 1 else (second, first)


def spell(patch: Patch, curve: Curve, x: ir.Value) -> ir.Value:
    """In standard operators, on float32."""

    def times(value: ir.Value, factor: float) -> ir.Value:
        return value if factor == 1 else patch.op("Mul", value, patch.scalar(factor))

    if curve.name == "silu":
        y = patch.op("Mul", x, patch.op("Sigmoid", times(x, curve.alpha)))
    elif curve.name in ("relu", "relu2"):
        y = patch.op("Relu", x)
        y = y if curve.name == "relu" else patch.op("Mul", y, y)
    else:
        if curve.name == "gelu":
            step = patch.op("Erf", patch.op("Div", x, patch.scalar(math.sqrt(2))))
        else:
            cubic = patch.op("Add", x, times(patch.op("Pow", x, patch.scalar(3)), 0.044715))
            step = patch.op("Tanh", times(cubic, math.sqrt(2 / math.pi)))
        y = patch.op("Mul", times(x, 0.5), patch.op("Add", step, patch.scalar(1)))
    return y


def expand(layer: Layer) -> Results:
    patch, curve, (gate, up) = layer.patch, read(layer.node), _gate_and_up(layer)
    y = layer.narrow(spell(patch, curve, patch.retype(gate, layer.dtype, ir.DataType.FLOAT)))
    return [y if up is None else patch.op("Mul", y, up)]


OPERATOR = LayerOperator(DOMAIN, "Activation", infer, expand)


def stock_curve(node: ir.Node) -> Curve | None:
    """What a node of a stock operator computes, after it has added any bias."""
    if (usual := _STOCK_CURVES.get((node.domain, node.op_type))) is None:
        return None
    function = "gelu_tanh" if setting(node, "approximate", "none") == "tanh" else usual.name
    return Curve(function, setting(node, "alpha", usual.alpha))


def _from_stock(layer: Layer) -> Results:
    layer.only(inputs=2, outputs=1, attributes="alpha approximate")
    x, bias, curve = layer.input(0), layer.typed(1, layer.dtype), stock_curve(layer.node)
    assert curve is not None
    return emit(layer.patch, curve, x if bias is None else layer.patch.op("Add", x, bias)).outputs


def _stock_node(patch: Patch, curve: Curve, x: ir.Value) -> ir.Value:
    attrs = {"alpha": curve.alpha} if curve.name == "silu" else {}
    return patch.node(_WRITTEN[curve.name], [x], attrs, domain=MICROSOFT).outputs[0]


def spell_for(profile: Profile, patch: Patch, curve: Curve, x: ir.Value) -> ir.Value:
    """As `spell`, but in one node where a stock runtime has a faster one."""
    support = profile.operator(_WRITTEN.get(curve.name, ""), "float32")
    return (_stock_node if support and support.cost <= 1 else spell)(patch, curve, x)


def _as_stock(layer: Layer) -> Results:
    gate, up = _gate_and_up(layer)
    y = _stock_node(layer.patch, read(layer.node), gate)
    return [y if up is None else layer.patch.op("Mul", y, up)]


def _written(function: str) -> LayerOperator:
    writing = _as_stock, lambda node, dtype: read(node).name == function
    return LayerOperator(MICROSOFT, _WRITTEN[function], like_input, _from_stock, *writing)


STOCK = (
    *map(_written, _WRITTEN),
    LayerOperator(MICROSOFT, "BiasGelu", like_input, _from_stock),
    LayerOperator("", "Gelu", like_input, _from_stock, since=20),
    LayerOperator("", "Swish", like_input, _from_stock, since=24),
)
