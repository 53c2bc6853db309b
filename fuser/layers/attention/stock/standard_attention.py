"""ONNX's Attention(Q, K, V, mask?, past_key?, past_value?), from opset 23."""

from math import inf

import onnx_ir as ir

from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings, head_size, heads_apart, width_of
from fuser.layers.attention.stock.parts import hiding_bias
from fuser.operators.layer import Layer, Results, Unreadable
from fuser.operators.operator import LayerOperator
from matchers.interface.ports import Ports
from matchers.shapes import sizes
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact

# From this opset a mask may be shorter than the keys, which onnxruntime's kernel refuses. Later opsets have
# no kernel, and ONNX's definition holds: the remaining keys are hidden, and the lowest number is no -inf.
_SHORT_MASKS = 24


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
        inputs |= _mask(layer, mask)
    scale = layer.setting("scale", 0.0) or head_size(layer, 0, heads) ** -0.5
    causal, softcap = layer.setting("is_causal", 0), max(layer.setting("softcap", 0.0), 0.0)
    if causal and cached and layer.dims(0)[-2] != layer.dims(1)[-2]:
        raise Unreadable("it is causal, and may have another number of queries than of new keys")
    settings = Settings(heads, kv_heads, scale, softcap, causal=causal, guard=int(mask is not None))
    y, *presents = attention.emit(patch, inputs, settings).outputs
    return [y if flat else heads_apart(patch, y, heads, width_of(layer, 2, kv_heads)), *presents]


def _mask(layer: Layer, mask: ir.Value) -> dict[In, ir.Value]:
    patch, dtype, past = layer.patch, layer.fact(3).dtype, layer.optional(4)
    if dtype is None or dtype not in (ir.DataType.BOOL, layer.dtype):
        raise Unreadable("its mask is of another type than its queries")
    keys = sizes.add(layer.dims(1)[-2], 0 if past is None else layer.dims(4)[2])
    if patch.opset == _SHORT_MASKS and layer.dims(3)[-1] != keys:
        raise Unreadable("its mask may be shorter than its keys")
    if missing := 4 - len(layer.dims(3)):
        mask = patch.unsqueeze(mask, range(missing))
    if patch.opset > _SHORT_MASKS:
        short = patch.op("Sub", patch.size(layer.input(1), len(layer.dims(1)) - 2), patch.size(mask, 3))
        short = short if past is None else patch.op("Add", short, patch.size(past, 2))
        pads = patch.op("Concat", patch.ints([0] * 7), short, axis=0)
        mask = patch.op("Pad", mask, pads, None if dtype == ir.DataType.BOOL else patch.scalar(-inf, dtype))
    elif dtype != ir.DataType.BOOL:
        mask = hiding_bias(layer, mask, dtype)
    return {In.KEEP if dtype == ir.DataType.BOOL else In.BIAS: mask}


OPERATOR = LayerOperator(
    "",
    "Attention",
    infer,
    expand,
    since=23,
    input_axes=("bs.|b.s.", "bn.|b.n.", "bn.|b.n.", "t|st|.st|b.st", "b.p.", "b.p."),
    ports=Ports(masks=(3,), pasts={4: 1, 5: 2}, lengths=6),
)
