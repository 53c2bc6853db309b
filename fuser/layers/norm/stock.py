"""LayerNormalization and RMSNormalization, and onnxruntime's Simplified and Skip forms of them."""

from functools import partial

import numpy as np
import onnx_ir as ir

from fuser.layers.norm import operator as norm
from fuser.operators.layer import Layer, Results, Unreadable
from fuser.operators.operator import MICROSOFT, LayerOperator, like_input
from matchers.layers.norm.moments import Divisor
from matchers.shapes.call import Call
from matchers.shapes.facts import UNKNOWN, Fact


def _row(layer: Layer, index: int) -> ir.Value | None:
    """A gain or a bias. Ours has one number for each place of the last axis, and does not broadcast."""
    if layer.optional(index) is not None and layer.dims(index) != (layer.size(0),):
        raise Unreadable("its gain or its bias is broadcast")
    return layer.typed(index)


def _expand(centred: bool, layer: Layer) -> Results:
    layer.only(inputs=2 + centred, outputs=1, attributes="axis epsilon stash_type")
    if layer.setting("axis", -1) not in (-1, len(layer.dims(0)) - 1) or layer.fact(1).dtype != layer.dtype:
        raise Unreadable("it runs over several axes, or changes the type")
    divisor = Divisor(centred, layer.setting("epsilon", 1e-5))
    return norm.emit(layer.patch, [layer.input(0), _row(layer, 1), _row(layer, 2)], divisor).outputs


def _expand_skip(centred: bool, layer: Layer) -> Results:
    """(input, skip, gain, [shift], bias) -> output, mean, inverse deviation, sum"""
    layer.only(inputs=4 + centred, outputs=4, attributes="epsilon")
    if layer.is_read(1) or layer.is_read(2) or layer.fact(1).dtype != layer.dtype:
        raise Unreadable("its statistics are read")
    patch, total, skip = layer.patch, layer.input(0), layer.input(1)
    # The bias belongs to whichever of the two a product gave, so that it can fold into that.
    if (bias := layer.optional(3 + centred)) is not None:
        total = patch.op("Add", total, bias)
    total = patch.op("Add", total, skip)
    inputs = [total, _row(layer, 2), _row(layer, 3) if centred else None]
    return [
        norm.emit(patch, inputs, Divisor(centred, layer.setting("epsilon", 1e-12))).outputs[0],
        None,
        None,
        total,
    ]


def _takes(centred: bool, node: ir.Node, dtype: ir.DataType) -> bool:
    divisor = norm.read(node)
    return divisor == Divisor(centred, divisor.epsilon)


def _emit(name: str, layer: Layer) -> Results:
    patch, divisor, total = layer.patch, norm.read(layer.node), norm.with_residual(layer)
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
    writing = partial(_emit, name), partial(_takes, centred)
    return LayerOperator("", name, infer, "norm", partial(_expand, centred), *writing, since, earlier_in)


OPERATORS = (
    _plain("LayerNormalization", centred=True, since=17, earlier_in="onnxruntime"),
    _plain("RMSNormalization", centred=False, since=23),
    _plain("SimplifiedLayerNormalization", centred=False, since=None),
    LayerOperator(MICROSOFT, "SkipLayerNormalization", _infer_skip, "norm", partial(_expand_skip, True)),
    LayerOperator(
        MICROSOFT, "SkipSimplifiedLayerNormalization", _infer_skip, "norm", partial(_expand_skip, False)
    ),
)
