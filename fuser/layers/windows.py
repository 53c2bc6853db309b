"""ai.fuser TiledConv(X, W, bias?): a convolution as a product of its windows, with channels last.

    [Transpose] -> Windows -> TiledMatMulNBits -> [Activation]

Like TiledLayerMatMul, it is made last and taken apart first. `Windows`, [B, ..., C] -> [B, ..., taps * C],
exists only between the passes. No file holds it, and it has no kernel.
"""

from math import prod

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Patch
from fuser.layers.activation import operator as activation
from fuser.operators.layer import Layer, Results, Unreadable, setting
from fuser.operators.lowbit import tiled
from fuser.operators.operator import CompositeOperator, LayerOperator
from matchers.graph.ops import operand
from matchers.shapes import sizes
from matchers.shapes.call import Call
from matchers.shapes.computing import convolved
from matchers.shapes.facts import Fact
from matchers.weights.consumers.use import Windows

_GEOMETRY, _OF_THE_ACTIVATION = Windows._fields, ("function", "alpha")
_END = 2**63 - 1


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def read(node: ir.Node) -> Windows:
    found = Windows(*(list(setting(node, name, ()) or ()) for name in _GEOMETRY))
    rank = len(found.kernel_shape)
    if not rank or list(map(len, found)) != [rank, rank, rank, 2 * rank]:
        raise Unreadable("its kernel_shape, strides, dilations and pads do not fit each other")
    return found


def emit(
    patch: Patch, x: ir.Value, windows: ir.Node, product: ir.Node, after: ir.Node | None, *, first: bool
) -> ir.Node:
    """`x` is the input of `windows`, or with `first` the same with channels first."""
    attrs = {**product.attributes, **windows.attributes, **(after.attributes if after else {})}
    inputs = [x, operand(product, 1), operand(product, 2)]
    return patch.node(CONV.name, inputs, attrs | ({"channels_first": 1} if first else {}), domain=DOMAIN)


def _separate(layer: Layer) -> Results:
    patch, node, x, windows = layer.patch, layer.node, layer.input(0), read(layer.node)
    if layer.setting("channels_first", 0):
        x = patch.op("Transpose", x, perm=channels_last(len(windows.strides) + 2))
    rows = patch.node(WINDOWS.name, [x], windows._asdict(), domain=DOMAIN).outputs[0]
    own = (*_GEOMETRY, *_OF_THE_ACTIVATION, "channels_first")
    attrs = {name: attr for name, attr in node.attributes.items() if name not in own}
    product = patch.node(tiled.MATMUL.name, [rows, layer.input(1), layer.optional(2)], attrs, domain=DOMAIN)
    patch.inherit(product)
    if "function" not in node.attributes:
        return product.outputs
    return activation.emit(patch, activation.read(node), product.outputs[0]).outputs


def _spell(layer: Layer) -> Results:
    """A Slice for each tap of each axis. The last axis goes first, as its taps lie closest in a row."""
    patch, x, (kernel, strides, dilations, pads) = layer.patch, layer.input(0), read(layer.node)
    rank = len(kernel)
    if any(pads):
        x = patch.op("Pad", x, patch.ints([0, *pads[:rank], 0, 0, *pads[rank:], 0]))
    for axis in reversed(range(rank)):
        reach = (kernel[axis] - 1) * dilations[axis]
        bounds = ((start, start - reach or _END) for start in range(0, reach + 1, dilations[axis]))
        taps = [
            patch.op("Slice", x, *(patch.ints([n]) for n in (*each, axis + 1, strides[axis])))
            for each in bounds
        ]
        x = patch.op("Concat", *taps, axis=rank + 1)
    return [x]


def _infer_windows(call: Call) -> list[Fact]:
    (batch, *space, channels), kernel = call.dims(), call.attrs["kernel_shape"]
    width = sizes.multiply(channels, prod(kernel))
    return [Fact(call.input(0).dtype, (batch, *convolved(call, space, kernel), width))]


def _infer_conv(call: Call) -> list[Fact]:
    dims, kernel = call.dims(), call.attrs["kernel_shape"]
    space = dims[2:] if call.attrs.get("channels_first") else dims[1:-1]
    return [Fact(call.input(0).dtype, (dims[0], *convolved(call, space, kernel), call.attrs["N"][0]))]


WINDOWS = LayerOperator(DOMAIN, Windows.__name__, _infer_windows, _spell)
CONV = CompositeOperator(DOMAIN, "TiledConv", _infer_conv, _separate)
