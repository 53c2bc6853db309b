"""com.microsoft MultiHeadAttention(Q, K, V, bias?, padding?, attention_bias?, past_key?, past_value?).

It adds no mask of its own, so it follows any padding. It has no groups either: the query heads of a group
are given to it as more tokens.

Attention(input, weights, bias?, mask?, past?, attention_bias?) is the same with its projections inside.
"""

from dataclasses import replace

import onnx_ir as ir

from fuser.graph.arranging import reshaped
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import AttentionLayer, In, Settings, head_size, heads_apart
from fuser.layers.attention.stock.parts import (
    Inputs,
    as_bias,
    distances,
    emit_with_presents,
    flat_operand,
    guarded,
    masks_can_be_added,
)
from fuser.operators.layer import FLOAT, Layer, Results, Unreadable
from fuser.operators.operator import MICROSOFT, LayerOperator
from matchers.graph.ops import op_of, operand
from matchers.interface.ports import Ports
from matchers.shapes import sizes
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact

EMPTY_SINCE = "1.30"
"""Up to 1.28 at least, it ends the process on an empty batch or no queries, and gives NaN for no keys."""


def infer(call: Call) -> list[Fact]:
    heads = call.attrs["num_heads"]
    query, key, value = (attention.by_heads(call, index, heads) for index in range(3))
    result = Fact(call.input(0).dtype, (query[0], query[2], sizes.multiply(heads, value[3])))
    if not call.has(6):
        call.broadcast((call.input(5).dims or ())[-1:], [key[2]])
        return [result, Fact(result.dtype, key), Fact(result.dtype, value)]
    presents = [
        attention.present_fact(call, 6 + index, new, grows=not call.has(8))
        for index, new in enumerate((key, value))
    ]
    call.broadcast((call.input(5).dims or ())[-1:], (presents[0].dims or ())[2:3])
    return [result, *presents]


def expand(layer: Layer) -> Results:
    cached = layer.optional(6) is not None
    layer.only(inputs=8, outputs=3, attributes="num_heads scale mask_filter_value unidirectional")
    if cached and sum(bool(value.name) for value in layer.node.outputs) < 3:
        raise Unreadable("it has a past and no present, and onnxruntime then passes over the past")
    patch, heads = layer.patch, layer.setting("num_heads")
    inputs: Inputs = {In(index): layer.input(index) for index in range(3)}
    ranks = [len(layer.dims(index)) for index in range(3)]
    if ranks not in ([3, 3, 3], [3, 4, 4]) or (ranks[1] == 4 and cached):
        raise Unreadable("its operands are packed")
    if (bias := layer.optional(3)) is not None:
        biases = patch.split(bias, [heads * head_size(layer, index, heads) for index in range(3)])
        # Keys and values that come by heads have theirs already.
        inputs |= {x: patch.op("Add", inputs[x], biases[x]) for x in inputs if ranks[x] == 3}
    past = patch.size(layer.input(6), 2) if cached else patch.ints([0])
    keys = patch.op("Add", past, patch.size(layer.input(1), ranks[1] - 2))
    same = layer.dims(0)[1] is not None and layer.dims(0)[1] == layer.dims(1)[-2]
    inputs[In.BIAS], causal = _masks(layer, _unpadded(layer, 4, keys), past, keys, queries_are_keys=same)
    inputs |= {In.PAST_KEY: _past(layer, 6), In.PAST_VALUE: _past(layer, 7)}
    scale = layer.setting("scale", 0.0) or head_size(layer, 0, heads) ** -0.5
    return emit_with_presents(layer, inputs, Settings(heads, heads, scale, causal=causal))


def _past(layer: Layer, index: int) -> ir.Value | None:
    """From before the Reshape that gives an empty past its batch, which TiledAttention does not need."""
    past = layer.optional(index)
    if past is None or (node := past.producer()) is None or op_of(node) != "Reshape":
        return past
    source, target = (layer.shapes.fact(value) for value in node.inputs)
    keeps = (target.items or ())[1:] == (0, 0, 0) and not node.attributes.get_int("allowzero", 0)
    return node.inputs[0] if keeps and len(source.dims or ()) == 4 else past


def takes(node: ir.Node, dtype: ir.DataType) -> bool:
    settings = Settings.of(node)
    plain = not (
        settings.softcap
        or settings.tokens_first
        or any(operand(node, x) for x in (In.SINKS, In.PAST_LENGTHS, In.PLACES))
    )
    return plain and masks_can_be_added(node, dtype)


def emit(node: Layer) -> Results:
    layer = AttentionLayer.of(node)
    patch, settings = layer.patch, layer.settings
    group, kv_heads = settings.group, settings.kv_heads
    past = [layer.optional(In.PAST_KEY), layer.optional(In.PAST_VALUE)]
    size, value_size = (head_size(layer, index, kv_heads) for index in (In.KEY, In.VALUE))
    if past[0] is not None and (size != value_size or layer.fact(In.PAST_KEY).dtype != layer.dtype):
        raise Unreadable("its cache is of two sizes, or of another type")
    query, seen = flat_operand(layer, In.QUERY), layer.in_sight()
    # Until it is cut to a layer's own length, the mask is the same for all layers, and is prepared once.
    bias = as_bias(replace(layer, settings=replace(settings, crop=0)) if seen is None else layer, seen)
    # Keys and values that are by heads already, as those of a cross-attention, are read where they lie.
    is_by_heads = len(layer.dims(In.KEY)) == len(layer.dims(In.VALUE)) == 4
    as_given = is_by_heads and past[0] is None and not settings.rotary_width and size == value_size
    key, value = (layer.input(x) if as_given else flat_operand(layer, x) for x in (In.KEY, In.VALUE))
    if group > 1:
        tokens = layer.tokens()
        rows = patch.op("Mul", tokens, patch.ints([group]))
        query = patch.op(
            "Transpose", patch.reshape(query, [0, 0, kv_heads, group, size]), perm=[0, 3, 1, 2, 4]
        )
        query = reshaped(patch, query, [0, rows, kv_heads * size])
        if any(layer.dims(index)[1] != 1 for index in (In.BIAS, In.KEEP) if layer.optional(index)):
            bias = patch.op("Expand", bias, patch.ints([settings.heads, 1, 1]))
            bias = reshaped(patch, bias, [0, kv_heads, rows, 0])
        elif bias is not None:
            bias = patch.op("Tile", bias, patch.ints([1, 1, group, 1]))
    bias = layer.cropped(bias) if seen is None else bias
    # A Concat passes over an empty past of any batch. This Reshape copies nothing. Its shape is no Concat,
    # as onnxruntime would put -1 for the batch at load, which fails on an empty past.
    batch = patch.op("Mul", patch.size(query, 0), patch.ints([1, 0, 0, 0]))
    past = [each and patch.op("Reshape", each, batch) for each in past]
    attrs = {"num_heads": kv_heads, "scale": settings.scale}
    inputs = [query, key, value, None, None, bias, *past]
    y, *presents = patch.node(
        OPERATOR.name, inputs, attrs, domain=MICROSOFT, outputs=len(layer.node.outputs)
    ).outputs
    if group > 1:
        y = reshaped(patch, y, [0, group, tokens, kv_heads, value_size])
        y = patch.op("Transpose", y, perm=[0, 2, 3, 1, 4])
        y = patch.reshape(y, [0, 0, settings.heads * value_size])
    return [guarded(layer, y), *presents]


OPERATOR = LayerOperator(
    MICROSOFT,
    "MultiHeadAttention",
    infer,
    expand,
    emit,
    takes,
    input_axes=("bs.", "bn.|b.n.", "bn.|b.n.", ".", "b|bt|bst", "b.st", "b.p.", "b.p."),
    ports=Ports(masks=(4, 5), pasts={6: 1, 7: 2}),
)


def _mask_value(layer: Layer) -> float:
    return float(layer.setting("mask_filter_value", -10000.0))


def _unpadded(layer: Layer, index: int, keys: ir.Value) -> ir.Value | None:
    """Where the mask at this place among the inputs lets a key through."""
    patch, mask = layer.patch, layer.optional(index)
    if mask is None:
        return None
    dims = layer.dims(index)
    if len(dims) == 1 and dims[0] == layer.dims(0)[0]:
        ends = patch.reshape(patch.cast(mask, ir.DataType.INT64), [-1, 1, 1, 1])
        return patch.op("Less", patch.count(keys), ends)
    if len(dims) not in (2, 3):
        raise Unreadable("its mask is in a form that is not covered")
    seen = patch.op("Greater", mask, patch.scalar(0, ir.DataType.INT32))
    return patch.unsqueeze(seen, [1, 2] if len(dims) == 2 else [1])


def _masks(
    layer: Layer, seen: ir.Value | None, past: ir.Value, keys: ir.Value, *, queries_are_keys: bool = True
) -> tuple[ir.Value | None, int]:
    """The one bias for the padding and the attention bias, and whether our node is to be causal."""
    patch, bias, causal = layer.patch, layer.typed(5), layer.setting("unidirectional", 0)
    if bias is not None and len(layer.dims(5)) != 4:
        raise Unreadable("its attention bias does not have four axes")
    mask = seen and patch.op("Where", seen, patch.scalar(0), patch.scalar(_mask_value(layer)))
    # Later keys only get the lowest number, so they count in a row whose earlier ones are as low.
    may_count = bias is not None or (seen is not None and _mask_value(layer) < float(FLOAT.min) / 2)
    if causal and (may_count or not queries_are_keys):
        tokens = patch.size(layer.input(0), 1)
        later = patch.op("Greater", distances(patch, past, tokens, keys), patch.ints([0]))
        if not queries_are_keys:  # The last query sees all keys, however many there are.
            leading = patch.op("Less", patch.count(tokens), patch.op("Sub", tokens, patch.ints([1])))
            later = patch.op("And", later, patch.unsqueeze(leading, [1]))
        causal, mask = 0, patch.op("Where", later, patch.scalar(float(FLOAT.min)), mask or patch.scalar(0))
    return patch.op("Add", bias, mask) if bias and mask else bias or mask, causal


def _infer_projecting(call: Call) -> list[Fact]:
    (batch, tokens, _), dtype, past = call.dims(), call.input(0).dtype, call.input(4).dims
    width = (call.attrs.get("qkv_hidden_sizes") or [sizes.quotient(call.dims(1)[1], 3)])[-1]
    present = past and (*past[:3], None if call.has(6) else sizes.add(past[3], tokens), past[4])
    return [Fact(dtype, (batch, tokens, width)), Fact(dtype, present)]


def _expand_projecting(layer: Layer) -> Results:
    """It brings the weights out as a MatMul, where a quantizer finds them."""
    past = layer.optional(4)
    attributes = "num_heads scale mask_filter_value unidirectional qkv_hidden_sizes rotary_embedding_dim"
    layer.only(inputs=6, outputs=2, attributes=attributes, do_rotary=0, past_present_share_buffer=0)
    patch, x, heads = layer.patch, layer.input(0), layer.setting("num_heads")
    widths = list(layer.node.attributes.get_ints("qkv_hidden_sizes", ())) or [layer.size(1) // 3] * 3
    if sum(widths) != layer.size(1) or len(widths) != 3:
        raise Unreadable("its sizes do not add up to its weight's")
    packed = patch.op("MatMul", x, layer.typed(1, layer.dtype))
    packed = packed if layer.optional(2) is None else patch.op("Add", packed, layer.input(2))
    tokens = patch.size(x, 1)
    keys = tokens if past is None else patch.op("Add", patch.size(past, 3), tokens)
    seen = _unpadded(layer, 3, keys)
    if seen is not None and len(layer.dims(3)) == 2:
        # onnxruntime passes over a mask of one column.
        is_ignored = patch.op("Equal", patch.size(seen, 3), patch.ints([1]))
        seen = patch.op("Or", seen, patch.op("Expand", is_ignored, keys))
    lowest = 0.0 if seen is None else _mask_value(layer)
    # It masks in float32, where a mask value that is beyond float16 still leaves a row finite.
    dtype = FLOAT if lowest < float(layer.dtype.min) else layer.dtype
    operands = patch.split(patch.retype(packed, layer.dtype, dtype), widths)
    inputs: Inputs = dict(zip(In, operands, strict=False))
    if past is not None:
        past = patch.retype(past, layer.dtype, dtype)
        for index in (0, 1):
            inputs[In(In.PAST_KEY + index)] = patch.op("Gather", past, patch.scalar(index, ir.DataType.INT64))
    inputs[In.BIAS], causal = _masks(layer, seen, patch.op("Sub", keys, tokens), keys)
    scale = layer.setting("scale", 0.0) or (widths[0] // heads) ** -0.5
    y, *presents = attention.emit(patch, inputs, Settings(heads, heads, scale, causal=causal)).outputs
    if past is None and layer.is_read(1):
        presents = [heads_apart(patch, operands[x], heads, widths[x] // heads) for x in (1, 2)]
    stacked = [patch.op("Concat", *(patch.unsqueeze(x, [0]) for x in presents), axis=0)] if presents else []
    return [patch.retype(result, dtype, layer.dtype) for result in (y, *stacked)]


PROJECTING = LayerOperator(
    MICROSOFT,
    "Attention",
    _infer_projecting,
    _expand_projecting,
    input_axes=("bsk", "k.", ".", "b|bt|bst", ".b.p.", "b.st"),
    ports=Ports(masks=(3, 5), pasts={4: 1}),
)
