"""com.microsoft Attention(input, weights, bias?, mask?, past?, attention_bias?).

It holds the Q, K and V weights itself. Its expansion brings them out as a MatMul, where a quantizer finds
them.
"""

import onnx_ir as ir

from fuser.operators.layers.layer import Layer, Unreadable
from fuser.operators.layers.own import attention
from fuser.operators.layers.own.attention_form import In, Settings
from fuser.operators.layers.stock.padding import padding_bias
from fuser.operators.operator import MICROSOFT, LayerOperator, Results
from matchers.shapes import sizes
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact


def infer(call: Call) -> list[Fact]:
    (batch, tokens, _), dtype, past = call.dims(), call.input(0).dtype, call.input(4).dims
    width = (call.attrs.get("qkv_hidden_sizes") or [sizes.quotient(call.dims(1)[1], 3)])[-1]
    present = past and (*past[:3], None if call.has(6) else sizes.add(past[3], tokens), past[4])
    return [Fact(dtype, (batch, tokens, width)), Fact(dtype, present)]


def expand(layer: Layer) -> Results:
    past, attributes = layer.optional(4), "num_heads scale mask_filter_value unidirectional qkv_hidden_sizes"
    layer.only(inputs=6, outputs=1 if past is None else 2, attributes=attributes)
    patch, x, heads = layer.patch, layer.input(0), layer.setting("num_heads")
    widths = list(layer.node.attributes.get_ints("qkv_hidden_sizes", ())) or [layer.size(1) // 3] * 3
    if sum(widths) != layer.size(1) or len(widths) != 3:
        raise Unreadable("its sizes do not add up to its weight's")
    packed = patch.op("MatMul", x, layer.typed(1, layer.dtype))
    packed = packed if layer.optional(2) is None else patch.op("Add", packed, layer.input(2))
    inputs: dict[In, ir.Value | None] = dict(zip(In, patch.split(packed, widths), strict=False))
    tokens = keys = patch.size(x, 1)
    if past is not None:
        keys = patch.op("Add", patch.size(past, 3), tokens)
        for index in (0, 1):
            inputs[In(In.PAST_KEY + index)] = patch.op("Gather", past, patch.scalar(index, ir.DataType.INT64))
    inputs[In.BIAS] = padding_bias(layer, 3, 5, keys)
    scale = layer.setting("scale", 0.0) or (widths[0] // heads) ** -0.5
    settings = Settings(heads, heads, scale, causal=layer.setting("unidirectional", 0))
    y, *presents = attention.emit(patch, inputs, settings).outputs
    return [
        y,
        *([patch.op("Concat", *(patch.unsqueeze(x, [0]) for x in presents), axis=0)] if presents else []),
    ]


OPERATOR = LayerOperator(MICROSOFT, "Attention", infer, "attention", expand)
