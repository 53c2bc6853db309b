"""onnxruntime's GatedRMSNorm, read as a norm over each run of its gain's length, and an activation."""

from fuser.graph.arranging import regroup
from fuser.layers.activation import operator as activation
from fuser.layers.norm import operator as norm
from fuser.operators.layer import Layer, Results, Unreadable
from fuser.operators.operator import MICROSOFT, LayerOperator, like_input
from matchers.layers.activation.curves import Curve
from matchers.layers.norm.moments import Divisor


def _expand(layer: Layer) -> Results:
    """(X, gain, gate)"""
    layer.only(inputs=3, outputs=1, attributes="activation epsilon")
    if (function := layer.setting("activation", "silu")) not in ("silu", "swish", "sigmoid"):
        raise Unreadable(f"its activation {function!r} is unknown")
    patch, rank, width, size = layer.patch, len(layer.dims(0)), layer.size(0), layer.size(1)
    if not size or width % size:
        raise Unreadable("its rows are no multiple of its gain")
    x = layer.input(0) if size == width else regroup(patch, layer.input(0), rank, 1, [width // size, size])
    (y,) = norm.emit(patch, [x, layer.wide(1)], Divisor(False, layer.setting("epsilon", 1e-5))).outputs
    y = y if size == width else regroup(patch, y, rank + 1, 2, [width])
    if function == "sigmoid":
        return [patch.op("Mul", y, patch.op("Sigmoid", layer.input(2)))]
    return activation.emit(patch, Curve("silu", 1.0), layer.input(2), y).outputs


OPERATOR = LayerOperator(
    MICROSOFT, "GatedRMSNorm", like_input, _expand, input_axes=(".|s.|bs.|bs..", ".", ".|s.|bs.|bs..")
)
