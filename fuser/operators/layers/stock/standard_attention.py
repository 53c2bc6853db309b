"""ONNX's Attention(Q, K, V, mask?, past_key?, past_value?), from opset 23."""

import onnx_ir as ir

from fuser.operators.layers.layer import Layer, Unreadable
from fuser.operators.layers.own import attention
from fuser.operators.layers.own.attention_form import In, Settings, head_size, heads_apart, width_of
from fuser.operators.layers.stock.attention_parts import hiding_bias
from fuser.operators.operator import LayerOperator, Results
from matchers.shapes import sizes
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact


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
    attributes = "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision"
    layer.only(inputs=6, outputs=3 if cached else 1, attributes=attributes)
    if layer.fact(2).dtype != layer.dtype:
        raise Unreadable("its values are of another type than its queries")
    patch, mask = layer.patch, layer.optional(3)
    heads, kv_heads = (
        layer.setting(name) if flat else layer.size(index, 1)
        for index, name in enumerate(("q_num_heads", "kv_num_heads"))
    )
    inputs: dict[In, ir.Value | None] = {In(index): layer.input(index) for index in range(3)}
    inputs |= {In.PAST_KEY: layer.optional(4), In.PAST_VALUE: layer.optional(5)}
    if mask is not None:
        if layer.setting("softcap", 0.0):
            raise Unreadable("releases disagree on whether its mask comes before its cap")
        missing, keys = 4 - len(layer.dims(3)), layer.dims(3)[-1]
        if patch.opset >= 24 and keys != sizes.add(layer.dims(1)[-2], layer.dims(4)[2] if cached else 0):
            raise Unreadable("its mask may be shorter than its keys")
        mask = patch.unsqueeze(mask, range(missing)) if missing else mask
        if (dtype := layer.fact(3).dtype) == ir.DataType.BOOL:
            inputs[In.KEEP] = mask
        elif dtype == layer.dtype:
            inputs[In.BIAS] = hiding_bias(layer, mask, layer.dtype)
        else:
            raise Unreadable("its mask is of another type than its queries")
    scale = layer.setting("scale", 0.0) or head_size(layer, 0, heads) ** -0.5
    causal, softcap = layer.setting("is_causal", 0), max(layer.setting("softcap", 0.0), 0.0)
    if causal and cached and layer.dims(0)[-2] != layer.dims(1)[-2]:
        raise Unreadable("it is causal, and may have another number of queries than of new keys")
    settings = Settings(heads, kv_heads, scale, softcap, causal=causal, guard=int(mask is not None))
    y, *presents = attention.emit(patch, inputs, settings).outputs
    return [y if flat else heads_apart(patch, y, heads, width_of(layer, 2, kv_heads)), *presents]


_AXES = ("bs.|b.s.", "bn.|b.n.", "bn.|b.n.", "t|st|.st|b.st", "b.p.", "b.p.")
OPERATOR = LayerOperator("", "Attention", infer, "attention", expand, since=23, axes=_AXES)
