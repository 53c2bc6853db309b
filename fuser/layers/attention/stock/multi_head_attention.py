"""com.microsoft MultiHeadAttention(Q, K, V, bias?, padding?, attention_bias?, past_key?, past_value?).

It adds no mask of its own, so it follows any padding. It has no groups either: the query heads of a group
are given to it as more tokens.
"""

from dataclasses import replace

import onnx_ir as ir

from fuser.graph.arranging import reshaped
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Lengths, Settings, cropped, head_size, in_sight
from fuser.layers.attention.stock.parts import (
    as_bias,
    flat_operand,
    guarded,
    masks_can_be_added,
    padding_bias,
    unpadded,
)
from fuser.operators.layer import Layer, Results, Unreadable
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
    layer.only(
        inputs=8, outputs=3 if cached else 1, attributes="num_heads scale mask_filter_value unidirectional"
    )
    if cached and sum(bool(value.name) for value in layer.node.outputs) < 3:
        raise Unreadable("it has a past and no present, and onnxruntime then passes over the past")
    patch = layer.patch
    heads = layer.setting("num_heads")
    operands = [layer.input(index) for index in range(3)]
    ranks = [len(layer.dims(index)) for index in range(3)]
    if ranks not in ([3, 3, 3], [3, 4, 4]) or (ranks[1] == 4 and (cached or layer.optional(3))):
        raise Unreadable("its operands are packed")
    if (bias := layer.optional(3)) is not None:
        parts = patch.split(bias, [layer.size(index) for index in range(3)])
        operands = [patch.op("Add", *pair) for pair in zip(operands, parts, strict=True)]
    if layer.setting("unidirectional", 0):
        raise Unreadable("it is unidirectional")
    scale = layer.setting("scale", 0.0) or head_size(layer, 0, heads) ** -0.5
    inputs: dict[In, ir.Value | None] = dict(zip(In, operands, strict=False))
    inputs |= {
        In.BIAS: padding_bias(layer, unpadded(layer, 4), 5),
        In.PAST_KEY: _past(layer, 6),
        In.PAST_VALUE: _past(layer, 7),
    }
    return attention.emit(patch, inputs, Settings(heads, heads, scale)).outputs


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
        settings.softcap or settings.tokens_first or operand(node, In.SINKS) or operand(node, In.PAST_LENGTHS)
    )
    return plain and masks_can_be_added(node, dtype)


def emit(layer: Layer) -> Results:
    patch, settings = layer.patch, Settings.of(layer.node)
    group = settings.group
    kv_heads = settings.kv_heads
    past = [layer.optional(In.PAST_KEY), layer.optional(In.PAST_VALUE)]
    size, value_size = (head_size(layer, index, kv_heads) for index in (In.KEY, In.VALUE))
    if past[0] is not None and (size != value_size or layer.fact(In.PAST_KEY).dtype != layer.dtype):
        raise Unreadable("its cache is of two sizes, or of another type")
    query, seen = flat_operand(layer, settings, In.QUERY), in_sight(layer, settings)
    # Until it is cut to a layer's own length, the mask is the same for all layers, and is prepared once.
    bias = as_bias(layer, replace(settings, crop=0) if seen is None else settings, seen)
    # Keys and values that are by heads already, as those of a cross-attention, are read where they lie.
    as_given = (
        past[0] is None
        and not settings.rotary_width
        and len(layer.dims(1)) == len(layer.dims(2)) == 4
        and size == value_size
    )
    key, value = (
        layer.input(index) if as_given else flat_operand(layer, settings, index)
        for index in (In.KEY, In.VALUE)
    )
    if group > 1:
        tokens = Lengths(layer, settings).tokens()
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
    bias = cropped(layer, settings, bias) if seen is None else bias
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
    return [guarded(layer, settings, y), *presents]


_AXES = ("bs.", "bn.|b.n.", "bn.|b.n.", ".", "bt|bst", "b.st", "b.p.", "b.p.")
OPERATOR = LayerOperator(
    MICROSOFT,
    "MultiHeadAttention",
    infer,
    "attention",
    expand,
    emit,
    takes,
    input_axes=_AXES,
    ports=Ports(masks=(4, 5), pasts={6: 1, 7: 2}),
)
