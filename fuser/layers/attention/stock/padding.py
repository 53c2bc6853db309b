"""The padding masks of onnxruntime's Attention and MultiHeadAttention, as the bias that they stand for."""

import onnx_ir as ir

from fuser.operators.layer import FLOAT, Layer, Unreadable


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
