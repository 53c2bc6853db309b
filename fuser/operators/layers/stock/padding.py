"""The padding masks of onnxruntime's Attention and MultiHeadAttention, as the bias that they stand for."""

import onnx_ir as ir

from fuser.operators.layers.layer import FLOAT, Layer, Unreadable


def padding_bias(layer: Layer, padding: int, bias: int, keys: ir.Value | None = None) -> ir.Value | None:
    """Given the places of the mask and of the attention bias among the inputs.

    A mask of lengths needs `keys`.
    """
    patch, mask, total = layer.patch, layer.optional(padding), layer.typed(bias)
    if total is not None and len(layer.dims(bias)) != 4:
        raise Unreadable("its attention bias does not have four axes")
    if mask is None:
        return total
    dims = layer.dims(padding)
    if len(dims) == 1 and keys is not None and dims[0] == layer.dims(0)[0]:
        ends = patch.reshape(patch.cast(mask, ir.DataType.INT64), [-1, 1, 1, 1])
        seen = patch.op("Less", patch.count(keys), ends)
    elif len(dims) in (2, 3):
        seen = patch.op("Greater", mask, patch.scalar(0, ir.DataType.INT32))
        seen = patch.unsqueeze(seen, [1, 2] if len(dims) == 2 else [1])
    else:
        raise Unreadable("its mask is in a form that is not covered")
    hidden = patch.op(
        "Where", seen, patch.scalar(0), patch.scalar(layer.setting("mask_filter_value", -10000.0), FLOAT)
    )
    return hidden if total is None else patch.op("Add", total, hidden)
