"""ai.fuser Activation(X, up?) -> Y"""

import math

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Patch
from fuser.operators.layer import Layer, Results, Unreadable, setting, without_defaults
from fuser.operators.operator import LayerOperator, like_input
from matchers.layers.activation.curves import NAMES, Curve
from matchers.shapes import sizes
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact


def emit(patch: Patch, curve: Curve, x: ir.Value, up: ir.Value | None = None, halves: int = 0) -> ir.Node:
    attrs = without_defaults(
        {"alpha": 1.0, "halves": 0}, function=curve.name, alpha=curve.alpha, halves=halves
    )
    return patch.node(OPERATOR.name, [x, up], attrs, domain=DOMAIN)


def read(node: ir.Node) -> Curve:
    if (name := setting(node, "function")) not in NAMES:
        raise Unreadable(f"its function {name!r} is unknown")
    return Curve(name, setting(node, "alpha", 1.0))


def infer(call: Call) -> list[Fact]:
    if not call.attrs.get("halves"):
        return like_input(call)
    return [Fact(call.input(0).dtype, (*call.dims()[:-1], sizes.quotient(call.dims()[-1], 2)))]


def gate_and_up(layer: Layer) -> tuple[ir.Value, ir.Value | None]:
    if not (halves := layer.setting("halves", 0)):
        return layer.input(0), layer.optional(1)
    first, second = layer.patch.split(layer.input(0), [layer.size(0) // 2] * 2)
    return (first, second) if halves == 1 else (second, first)


def expand(layer: Layer) -> Results:
    patch, curve, (gate, up) = layer.patch, read(layer.node), gate_and_up(layer)
    x = patch.retype(gate, layer.dtype, ir.DataType.FLOAT)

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
    y = layer.narrow(y)
    return [y if up is None else patch.op("Mul", y, up)]


OPERATOR = LayerOperator(DOMAIN, "Activation", infer, "activation", expand)
