"""What onnxruntime's attentions have in common: their masks, and the layout of their operands."""

from math import inf

import onnx_ir as ir

from fuser.layers.attention.operator import zero_for_nan
from fuser.layers.attention.signature import (
    In,
    Lengths,
    Settings,
    cropped,
    heads_together,
    tables_for,
    width_of,
)
from fuser.layers.rotary import stock as rotary_embedding
from fuser.operators.layer import FLOAT, Layer, Unreadable
from matchers.graph.ops import operand
from matchers.layers.attention.scores import ABSORBING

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


def as_bias(layer: Layer, settings: Settings, seen: ir.Value | None = None) -> ir.Value | None:
    """[batch or 1, heads or 1, tokens, keys]. onnxruntime broadcasts no other axis."""
    patch, dtype = layer.patch, layer.dtype
    bias = cropped(layer, settings, layer.typed(In.BIAS, dtype))
    keep = cropped(layer, settings, layer.optional(In.KEEP))
    # Under a fill, the scores of a row that sees no key are all equal. The lowest number makes them so too.
    fill = settings.fill if settings.fill < ABSORBING else float(FLOAT.min)
    if settings.keep_first and keep is not None and bias is not None:
        selected = patch.op("Where", keep, patch.scalar(0, dtype), patch.scalar(fill, dtype))
        bias, keep = patch.op("Add", selected, bias), None
    for mask, number in ((keep, fill), (seen, -inf)):
        if mask is not None:
            bias = patch.op("Where", mask, bias or patch.scalar(0, dtype), patch.scalar(number, dtype))
    if bias is None:
        return None
    lengths = Lengths(layer, settings)
    masks = (index for index in (In.BIAS, In.KEEP) if layer.optional(index))
    has_keys = seen is not None or any(layer.dims(index)[3] != 1 for index in masks)
    keys = patch.ints([1]) if has_keys else lengths.total()
    return patch.op("Expand", bias, patch.op("Concat", lengths.tokens(), keys, axis=0))


def hiding_bias(layer: Layer, bias: ir.Value, summed_in: ir.DataType) -> ir.Value:
    """onnxruntime gives zeros for a row that is all the lowest number, as a guard does for one of -inf."""
    patch, dtype = layer.patch, layer.dtype
    if dtype != summed_in:
        return bias
    seen = patch.op("Greater", bias, patch.scalar(float(dtype.min), dtype))
    return patch.op("Where", seen, bias, patch.scalar(-inf, dtype))


def flat_operand(layer: Layer, settings: Settings, index: In) -> ir.Value:
    """[batch, tokens, heads * size], rotated."""
    patch, value = layer.patch, layer.input(index)
    heads = settings.heads if index is In.QUERY else settings.kv_heads
    if len(layer.dims(index)) == 4:
        value = heads_together(patch, value, width_of(layer, index, heads, heads))
    if index is In.VALUE or layer.optional(In.COS) is None:
        return value
    if layer.size(In.COS) != settings.rotary_width // 2:
        raise Unreadable("its rotary has a table entry for each feature")
    tables = tables_for(layer, settings, index, layer.dtype)
    return rotary_embedding.write(patch, value, 1, heads, tables, settings.pairing)


def guarded(layer: Layer, settings: Settings, y: ir.Value) -> ir.Value:
    """A row of NaN probabilities gives a row of NaN, which is cheaper to replace."""
    return zero_for_nan(layer.patch, y, layer.dtype) if settings.guard else y


def mask_value(layer: Layer) -> float:
    return float(layer.setting("mask_filter_value", -10000.0))


def unpadded(layer: Layer, index: int, keys: ir.Value | None = None) -> ir.Value | None:
    """Where the mask at this place among the inputs lets a key through. A mask of lengths needs `keys`."""
    patch, mask = layer.patch, layer.optional(index)
    if mask is None:
        return None
    dims = layer.dims(index)
    if len(dims) == 1 and keys is not None and dims[0] == layer.dims(0)[0]:
        ends = patch.reshape(patch.cast(mask, ir.DataType.INT64), [-1, 1, 1, 1])
        return patch.op("Less", patch.count(keys), ends)
    if len(dims) not in (2, 3):
        raise Unreadable("its mask is in a form that is not covered")
    seen = patch.op("Greater", mask, patch.scalar(0, ir.DataType.INT32))
    return patch.unsqueeze(seen, [1, 2] if len(dims) == 2 else [1])


def padding_bias(
    layer: Layer, seen: ir.Value | None, index: int, later: ir.Value | None = None
) -> ir.Value | None:
    """With the attention bias at this place among the inputs. `later` keys get the lowest number."""
    patch, bias = layer.patch, layer.typed(index)
    if bias is not None and len(layer.dims(index)) != 4:
        raise Unreadable("its attention bias does not have four axes")
    mask = seen and patch.op("Where", seen, patch.scalar(0), patch.scalar(mask_value(layer)))
    if later is not None:
        mask = patch.op("Where", later, patch.scalar(float(FLOAT.min)), mask or patch.scalar(0))
    return patch.op("Add", bias, mask) if bias and mask else bias or mask
