"""ai.fuser Norm(X, gain?, bias?, residual?) -> Y, sum?

Its stock forms are LayerNormalization and RMSNormalization, and onnxruntime's Simplified and Skip ones.
"""

from dataclasses import asdict
from functools import partial

import numpy as np
import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Patch
from fuser.operators.layer import Layer, Results, Unreadable, setting, without_defaults
from fuser.operators.operator import MICROSOFT, LayerOperator, like_input
from matchers.layers.norm.moments import Divisor
from matchers.shapes.call import Call
from matchers.shapes.facts import UNKNOWN, Fact

_DEFAULTS = {"centred": 0, "epsilon": 0.0, "offset": 0.0, "floor": 0.0}


def emit(patch: Patch, inputs: list[ir.Value | None], divisor: Divisor, *, outputs: int = 1) -> ir.Node:
    attrs = without_defaults(_DEFAULTS, **asdict(divisor) | {"centred": int(divisor.centred)})
    return patch.node(OPERATOR.name, inputs, attrs, domain=DOMAIN, outputs=outputs)


def read(node: ir.Node) -> Divisor:
    centred, *numbers = (setting(node, name, default) for name, default in _DEFAULTS.items())
    return Divisor(bool(centred), *numbers)


def _with_residual(layer: Layer) -> ir.Value:
    residual = layer.optional(3)
    return layer.input(0) if residual is None else layer.patch.op("Add", layer.input(0), residual)


def expand(layer: Layer) -> Results:
    patch, divisor, total = layer.patch, read(layer.node), _with_residual(layer)
    x = patch.retype(total, layer.dtype, ir.DataType.FLOAT)
    if divisor.centred:
        x = patch.op("Sub", x, patch.with_axes("ReduceMean", x, [-1]))
    variance = patch.with_axes("ReduceMean", patch.op("Pow", x, patch.scalar(2)), [-1])
    root = patch.op("Sqrt", patch.op("Add", variance, patch.scalar(divisor.epsilon)))
    for op, number in (("Add", divisor.offset), ("Max", divisor.floor)):
        root = patch.op(op, root, patch.scalar(number)) if number else root
    y = patch.op("Div", x, root)
    for op, index in (("Mul", 1), ("Add", 2)):
        y = patch.op(op, y, layer.input(index)) if layer.optional(index) else y
    return [layer.narrow(y), total]


OPERATOR = LayerOperator(DOMAIN, "Norm", lambda call: like_input(call) * 2, expand)


def _row(layer: Layer, index: int) -> ir.Value | None:
    """A gain or a bias. Ours has one number for each place of the last axis, and does not broadcast."""
    if layer.optional(index) is not None and layer.dims(index) != (layer.size(0),):
        raise Unreadable("its gain or its bias is broadcast")
    return layer.typed(index)


def _require_one_type(layer: Layer) -> None:
    if layer.fact(1).dtype != layer.dtype:
        raise Unreadable("its second input is not known to have the type of its first", "unsupported-type")


def _from_stock(centred: bool, layer: Layer) -> Results:
    layer.only(inputs=2 + centred, outputs=1, attributes="axis epsilon stash_type")
    if layer.setting("axis", -1) not in (-1, len(layer.dims(0)) - 1):
        raise Unreadable("it runs over several axes")
    _require_one_type(layer)
    divisor = Divisor(centred, layer.setting("epsilon", 1e-5))
    return emit(layer.patch, [layer.input(0), _row(layer, 1), _row(layer, 2)], divisor).outputs


def _from_skip(centred: bool, layer: Layer) -> Results:
    """(input, skip, gain, [shift], bias) -> output, mean, inverse deviation, sum"""
    layer.only(inputs=4 + centred, outputs=4, attributes="epsilon")
    if layer.is_read(1) or layer.is_read(2):
        raise Unreadable("its statistics are read")
    _require_one_type(layer)
    patch, total, skip = layer.patch, layer.input(0), layer.input(1)
    # The bias belongs to whichever of the two a product gave, so that it can fold into that.
    if (bias := layer.optional(3 + centred)) is not None:
        total = patch.op("Add", total, bias)
    total = patch.op("Add", total, skip)
    inputs = [total, _row(layer, 2), _row(layer, 3) if centred else None]
    (y,) = emit(patch, inputs, Divisor(centred, layer.setting("epsilon", 1e-12))).outputs
    return [y, None, None, total]


def _takes(centred: bool, node: ir.Node, dtype: ir.DataType) -> bool:
    divisor = read(node)
    return divisor == Divisor(centred, divisor.epsilon)


def _as_stock(name: str, layer: Layer) -> Results:
    patch, divisor, total = layer.patch, read(layer.node), _with_residual(layer)
    gain = layer.typed(1, layer.dtype) or patch.constant("gain", np.ones(layer.size(0), layer.dtype.numpy()))
    bias = layer.typed(2, layer.dtype)
    y = patch.op(name, total, gain, bias if divisor.centred else None, axis=-1, epsilon=divisor.epsilon)
    return [y if divisor.centred or bias is None else patch.op("Add", y, bias), total]


def _infer_simplified(call: Call) -> list[Fact]:
    return [Fact(call.input(1).dtype, call.input(0).dims)]


def _infer_skip(call: Call) -> list[Fact]:
    return [*like_input(call), UNKNOWN, UNKNOWN, *like_input(call)]


def _plain(name: str, *, centred: bool, since: int | None, earlier_in: str | None = None) -> LayerOperator:
    infer = like_input if centred else _infer_simplified
    writing = partial(_as_stock, name), partial(_takes, centred)
    return LayerOperator("", name, infer, partial(_from_stock, centred), *writing, since, earlier_in)


STOCK = (
    _plain("LayerNormalization", centred=True, since=17, earlier_in="onnxruntime"),
    _plain("RMSNormalization", centred=False, since=23),
    _plain("SimplifiedLayerNormalization", centred=False, since=None),
    LayerOperator(MICROSOFT, "SkipLayerNormalization", _infer_skip, partial(_from_skip, True)),
    LayerOperator(MICROSOFT, "SkipSimplifiedLayerNormalization", _infer_skip, partial(_from_skip, False)),
)
