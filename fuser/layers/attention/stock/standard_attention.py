"""ONNX's Attention(Q, K, V, mask?, past_key?, past_value?, lengths?), from opset 23."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from math import inf

import numpy as np
import onnx_ir as ir

from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings, head_size, heads_apart, width_of
from fuser.layers.attention.stock.parts import Inputs, distances, emit_with_presents, hiding_bias
from fuser.operators.layer import Layer, Results, Unreadable
from fuser.operators.operator import LayerOperator
from matchers.interface.ports import Ports
from matchers.lazy.expr import Array
from matchers.shapes import sizes
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact

# From this opset a mask may be shorter than the keys, which onnxruntime's kernel refuses. Later opsets have
# no kernel, and ONNX's definition holds: the remaining keys are hidden, and the lowest number is no -inf.
_SHORT_MASKS = 24
_ATTRIBUTES = (
    "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision"
    " left_window_size right_window_size"
)


def infer(call: Call) -> list[Fact]:
    flat = len(call.dims()) == 3
    counts = [
        call.attrs[name] if flat else call.dims(index)[1]
        for index, name in enumerate(("q_num_heads", "kv_num_heads", "kv_num_heads"))
    ]
    query, key, value = (attention.by_heads(call, index, count) for index, count in enumerate(counts))
    dims = (query[0], query[2], sizes.multiply(counts[0], value[3])) if flat else (*query[:3], value[3])
    presents = [
        attention.present_fact(call, 4 + index, new)
        if call.has(4)
        else Fact(call.input(1 + index).dtype, new)
        for index, new in enumerate((key, value))
    ]
    call.broadcast(call.input(3).dims or (), (*query[:3], (presents[0].dims or [None] * 4)[2]))
    return [Fact(call.input(0).dtype, dims), *presents]


def expand(layer: Layer) -> Results:
    cached, flat = layer.optional(4) is not None, len(layer.dims(0)) == 3
    layer.only(inputs=6 if cached else 7, outputs=3, attributes=_ATTRIBUTES)
    if layer.fact(2).dtype != layer.dtype:
        raise Unreadable("its values are of another type than its queries")
    patch, lengths = layer.patch, layer.optional(6)
    heads, kv_heads = (
        layer.setting(name) if flat else layer.size(index, 1)
        for index, name in enumerate(("q_num_heads", "kv_num_heads"))
    )
    causal, left = layer.setting("is_causal", 0), layer.setting("left_window_size", -1)
    right = 0 if causal else layer.setting("right_window_size", -1)
    if causal and cached and layer.dims(0)[-2] != layer.dims(1)[-2]:
        raise Unreadable("it is causal, and may have another number of queries than of new keys")
    inputs: Inputs = {In(index): layer.input(index) for index in range(3)}
    inputs |= {In.PAST_KEY: layer.optional(4), In.PAST_VALUE: layer.optional(5)} | _mask(layer)
    scale = layer.setting("scale", 0.0) or head_size(layer, 0, heads) ** -0.5
    may_see_nothing = bool(layer.optional(3) or lengths) or left >= 0
    settings = Settings(
        heads, kv_heads, scale, max(layer.setting("softcap", 0.0), 0.0), guard=int(may_see_nothing)
    )
    if right == 0 and lengths is None:
        settings = replace(settings, causal=1, window=max(left + 1, 0))
    elif tests := [*filter(None, [inputs.get(In.KEEP)]), *_limits(layer, left, right)]:
        inputs[In.KEEP] = reduce(partial(patch.op, "And"), tests)
    y, *presents = emit_with_presents(layer, inputs, settings)
    return [y if flat else heads_apart(patch, y, heads, width_of(layer, 2, kv_heads)), *presents]


def _tokens(layer: Layer, index: int) -> ir.Value:
    return layer.patch.size(layer.input(index), len(layer.dims(index)) - 2)


def _keys(layer: Layer) -> ir.Value:
    new = _tokens(layer, 1)
    return new if layer.optional(4) is None else layer.patch.op("Add", _tokens(layer, 4), new)


def _limits(layer: Layer, left: int, right: int) -> Iterator[ir.Value]:
    """What the lengths and each side of the window let through. Under lengths, the queries come last."""
    patch, lengths = layer.patch, layer.optional(6)
    if lengths is not None and right != 0:
        yield patch.op("Less", patch.count(_keys(layer)), patch.reshape(lengths, [-1, 1, 1, 1]))
    if max(left, right) < 0:
        return
    tokens = _tokens(layer, 0)
    first = patch.op("Sub", *((lengths, tokens) if lengths else (_keys(layer), _tokens(layer, 1))))
    after = distances(patch, first, tokens, _keys(layer))
    if left >= 0:
        yield patch.op("GreaterOrEqual", after, patch.ints([-left]))
    if right >= 0:
        yield patch.op("LessOrEqual", after, patch.ints([right]))


def _mask(layer: Layer) -> Inputs:
    """One of integers is added, as one of floats is. onnxruntime has no kernel for it."""
    patch, mask, dtype = layer.patch, layer.optional(3), layer.fact(3).dtype
    if mask is None:
        return {}
    if dtype is None or not (dtype.is_integer() or dtype in (ir.DataType.BOOL, layer.dtype)):
        raise Unreadable("its mask is of another type than its queries")
    selects = dtype == ir.DataType.BOOL
    mask = mask if selects else patch.retype(mask, dtype, layer.dtype)
    if missing := 4 - len(layer.dims(3)):
        mask = patch.unsqueeze(mask, range(missing))
    keys = sizes.add(layer.dims(1)[-2], 0 if layer.optional(4) is None else layer.dims(4)[2])
    has_kernel = patch.opset <= _SHORT_MASKS and not dtype.is_integer()
    if patch.opset >= _SHORT_MASKS and not (has_kernel and keys is not None and layer.dims(3)[-1] == keys):
        pads = patch.op(
            "Concat", patch.ints([0] * 7), patch.op("Sub", _keys(layer), patch.size(mask, 3)), axis=0
        )
        mask = patch.op("Pad", mask, pads, None if selects else patch.scalar(-inf, layer.dtype))
    if selects:
        return {In.KEEP: mask}
    return {In.BIAS: hiding_bias(layer, mask, layer.dtype) if has_kernel else mask}


def _adjusted(node: ir.Node, inputs: Mapping[int, Array]) -> dict[int, Array]:
    found, new = {}, inputs[1].shape[-2]
    if 6 in inputs:
        found[6] = np.maximum(new - 1 - np.arange(len(inputs[6])), 1)
    if node.attributes.get_float("softcap", 0.0) > 0 and len(inputs[0]) > 1:
        # Older releases cap a score after the mask. That shows where the visible scores are at the cap too.
        found |= {0: inputs[0].copy(), 1: inputs[1].copy()}
        found[0][-1], found[1][-1] = 64, -64
    return found


OPERATOR = LayerOperator(
    "",
    "Attention",
    infer,
    expand,
    since=23,
    input_axes=("bs.|b.s.", "bn.|b.n.", "bn.|b.n.", "t|st|.st|b.st", "b.p.", "b.p.", "b"),
    adjust=_adjusted,
    ports=Ports(masks=(3,), pasts={4: 1, 5: 2}, lengths=6),
)
