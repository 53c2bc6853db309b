"""ONNX's Gelu and Swish, and onnxruntime's Gelu, BiasGelu, FastGelu and QuickGelu."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from fuser.layers.activation import operator as activation
from fuser.operators.layer import Layer, Results
from fuser.operators.operator import MICROSOFT, LayerOperator, like_input
from matchers.layers.activation.curves import Curve


def _expand(curve_of: Callable[[Layer], Curve], layer: Layer) -> Results:
    layer.only(inputs=2, outputs=1, attributes="alpha approximate")
    x, bias = layer.input(0), layer.typed(1, layer.dtype)
    x = x if bias is None else layer.patch.op("Add", x, bias)
    return activation.emit(layer.patch, curve_of(layer), x).outputs


def _emit(name: str, layer: Layer) -> Results:
    patch, curve, (gate, up) = layer.patch, activation.read(layer.node), activation.gate_and_up(layer)
    y = patch.node(
        name, [gate], {"alpha": curve.alpha} if curve.name == "silu" else {}, domain=MICROSOFT
    ).outputs[0]
    return [y if up is None else patch.op("Mul", y, up)]


def _microsoft(name: str, curve: str, *, written: bool = True) -> LayerOperator:
    def curve_of(layer: Layer) -> Curve:
        return Curve(curve, layer.setting("alpha", 1.702) if curve == "silu" else 1.0)

    def takes(node: ir.Node, dtype: ir.DataType) -> bool:
        return activation.read(node).name == curve

    emit = partial(_emit, name) if written else None
    return LayerOperator(MICROSOFT, name, like_input, "activation", partial(_expand, curve_of), emit, takes)


def _gelu(layer: Layer) -> Curve:
    return Curve("gelu_tanh" if layer.setting("approximate", "none") == "tanh" else "gelu")


def _swish(layer: Layer) -> Curve:
    return Curve("silu", layer.setting("alpha", 1.0))


OPERATORS = (
    _microsoft("QuickGelu", "silu"),
    _microsoft("Gelu", "gelu"),
    _microsoft("BiasGelu", "gelu", written=False),
    _microsoft("FastGelu", "gelu_tanh"),
    LayerOperator("", "Gelu", like_input, "activation", partial(_expand, _gelu), since=20),
    LayerOperator("", "Swish", like_input, "activation", partial(_expand, _swish), since=24),
)
