"""What onnxruntime's attentions have in common: their masks, and the layout of their operands."""

from math import inf

import onnx_ir as ir

from fuser.graph.editing import Patch
from fuser.layers.attention.operator import emit, zero_for_nan
from fuser.layers.attention.signature import (
    AttentionLayer,
    In,
    Settings,
    heads_apart,
    heads_together,
    width_of,
)
from fuser.layers.rotary import operator as rotary
from fuser.operators.layer import FLOAT, Layer, Unreadable
from matchers.graph.ops import operand
from matchers.layers.attention.scores import ABSORBING

Inputs = dict[In, ir.Value | None]

# A key whose score is this low gets no weight beside any that is seen.
_HIDING = -1e4


def masks_can_be_added(node: ir.Node, dtype: ir.DataType) -> bool:
    """Whether one bias does what the node's masks do, also in a row that sees no key."""
    settings = Settings.of(node)
    if operand(node, In.KEEP) is None:
        return True
    alone = operand(node, In.BIAS) is None and dtype == FLOAT
    absorbs = settings.fill == -inf or (settings.fill < ABSORBING and dtype == FLOAT)
    return absorbs or (alone and settings.fill <= _HIDING)


def as_bias(layer: AttentionLayer, seen: ir.Value | None = None) -> ir.Value | None:
    """[batch or 1, heads or 1, tokens, keys]. onnxruntime broadcasts no other axis."""
    patch, dtype = layer.patch, layer.dtype
    # Under a fill, the scores of a row that sees no key are all equal. The lowest number makes them so too.
    fill = layer.settings.fill if layer.settings.fill < ABSORBING else float(FLOAT.min)
    bias = layer.selected(seen, layer.masked(None, fill, dtype), -inf, dtype)
    if bias is None:
        return None
    masks = (index for index in (In.BIAS, In.KEEP) if layer.optional(index))
    has_keys = seen is not None or any(layer.dims(index)[3] != 1 for index in masks)
    keys = patch.ints([1]) if has_keys else layer.total()
    return patch.op("Expand", bias, patch.op("Concat", layer.tokens(), keys, axis=0))


def hiding_bias(layer: Layer, bias: ir.Value, summed_in: ir.DataType) -> ir.Value:
    """onnxruntime gives zeros for a row that is all the lowest number, as a guard does for one of -inf."""
    patch, dtype = layer.patch, layer.dtype
    if dtype != summed_in:
        return bias
    seen = patch.op("Greater", bias, patch.scalar(float(dtype.min), dtype))
    return patch.op("Where", seen, bias, patch.scalar(-inf, dtype))


def emit_with_presents(layer: Layer, inputs: Inputs, settings: Settings) -> list[ir.Value]:
    """Our node for a stock one. Without a past, the presents are only the keys and values again, by heads."""
    if inputs.get(In.PAST_KEY) is not None or not (layer.is_read(1) or layer.is_read(2)):
        return list(emit(layer.patch, inputs, settings).outputs)
    heads, presents = settings.kv_heads, {}
    for index in (In.KEY, In.VALUE):
        new = inputs[index] or layer.input(index)
        is_flat = len(layer.dims(index)) == 3
        presents[index] = (
            heads_apart(layer.patch, new, heads, width_of(layer, index, heads)) if is_flat else new
        )
    return [*emit(layer.patch, {**inputs, **presents}, settings).outputs, *presents.values()]


def distances(patch: Patch, first: ir.Value, tokens: ir.Value, keys: ir.Value) -> ir.Value:
    """[batch or 1, 1, tokens, keys]: how far each key lies after each query. Those start at `first`."""
    own = patch.op("Add", patch.reshape(first, [-1, 1, 1, 1]), patch.unsqueeze(patch.count(tokens), [1]))
    return patch.op("Sub", patch.count(keys), own)


def flat_operand(layer: AttentionLayer, index: In) -> ir.Value:
    """[batch, tokens, heads * size], rotated."""
    patch, value = layer.patch, layer.input(index)
    heads = layer.heads(index)
    if len(layer.dims(index)) == 4:
        value = heads_together(patch, value, width_of(layer, index, heads, heads))
    if (first := layer.first_table(index)) is None:
        return value
    if layer.size(first) != abs(layer.settings.rotary_width) // 2:
        raise Unreadable("its rotary has a table entry for each feature")
    tables = layer.tables(index, layer.dtype)
    return rotary.write_embedding(patch, value, 1, heads, tables, layer.settings.pairing)


def guarded(layer: AttentionLayer, y: ir.Value) -> ir.Value:
    """A row of NaN probabilities gives a row of NaN, which is cheaper to replace."""
    return zero_for_nan(layer.patch, y, layer.dtype) if layer.settings.guard else y
