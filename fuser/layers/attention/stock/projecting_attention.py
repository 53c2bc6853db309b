"""com.microsoft Attention(input, weights, bias?, mask?, past?, attention_bias?).

It holds the Q, K and V weights itself. Its expansion brings them out as a MatMul, where a quantizer finds
them.
"""

import onnx_ir as ir

from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings
from fuser.layers.attention.stock.parts import mask_value, padding_bias, unpadded
from fuser.operators.layer import FLOAT, Layer, Results, Unreadable
from fuser.operators.operator import MICROSOFT, LayerOperator
from matchers.interface.ports import Ports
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
    tokens = patch.size(x, 1)
    keys = tokens if past is None else patch.op("Add", patch.size(past, 3), tokens)
    seen = unpadded(layer, 3, keys)
    if seen is not None and len(layer.dims(3)) == 2:
        # onnxruntime passes over a mask of one column.
        is_ignored = patch.op("Equal", patch.size(seen, 3), patch.ints([1]))
        seen = patch.op("Or", seen, patch.op("Expand", is_ignored, keys))
    lowest = 0.0 if seen is None else mask_value(layer)
    # It masks in float32, where a mask value that is beyond float16 still leaves a row finite.
    dtype = FLOAT if lowest < float(layer.dtype.min) else layer.dtype
    operands = patch.split(patch.retype(packed, layer.dtype, dtype), widths)
    inputs: dict[In, ir.Value | None] = dict(zip(In, operands, strict=False))
    if past is not None:
        past = patch.retype(past, layer.dtype, dtype)
        for index in (0, 1):
            inputs[In(In.PAST_KEY + index)] = patch.op("Gather", past, patch.scalar(index, ir.DataType.INT64))
    causal, later = layer.setting("unidirectional", 0), None
    if causal and (lowest < float(FLOAT.min) / 2 or layer.optional(5) is not None):
        # Later keys only get the lowest number, so they count in a row whose earlier ones are as low.
        own = patch.op("Add", patch.count(tokens), patch.op("Sub", keys, tokens))
        causal, later = 0, patch.op("Greater", patch.count(keys), patch.unsqueeze(own, [0, 1, 3]))
    inputs[In.BIAS] = padding_bias(layer, seen, 5, later)
    scale = layer.setting("scale", 0.0) or (widths[0] // heads) ** -0.5
    y, *presents = attention.emit(patch, inputs, Settings(heads, heads, scale, causal=causal)).outputs
    stacked = [patch.op("Concat", *(patch.unsqueeze(x, [0]) for x in presents), axis=0)] if presents else []
    return [patch.retype(result, dtype, layer.dtype) for result in (y, *stacked)]


_AXES = ("bsk", "k.", ".", "b|bt|bst", ".b.p.", "b.st")
OPERATOR = LayerOperator(
    MICROSOFT,
    "Attention",
    infer,
    "attention",
    expand,
    input_axes=_AXES,
    ports=Ports(masks=(3, 5), pasts={4: 1}),
)
