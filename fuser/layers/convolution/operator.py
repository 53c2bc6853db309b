"""ai.fuser ShortConvolution(X, weight, bias?, past?, mask?) -> Y, present?

Its stock forms are ONNX's and onnxruntime's CausalConvWithState.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Patch
from fuser.layers.activation import operator as activation
from fuser.operators.layer import Layer, Results, Unreadable, setting, without_defaults
from fuser.operators.operator import MICROSOFT, LayerOperator, like_input
from matchers.graph.ops import operand
from matchers.interface.ports import Ports
from matchers.layers.activation.curves import Curve
from matchers.layers.convolution.match import Filter
from matchers.shapes import sizes
from matchers.shapes.call import Call, Unknown
from matchers.shapes.facts import Fact
from matchers.shapes.sizes import Dim

X, WEIGHT, BIAS, PAST, MASK = range(5)
_END = np.iinfo(np.int64).max
STANDARD = "Conv"
"""The name under which a profile lists what `expand` writes."""
_STOCK_NAME = "CausalConvWithState"


def emit(patch: Patch, inputs: list[ir.Value | None], own: Filter, *, present: bool = False) -> ir.Node:
    numbers = without_defaults(Filter()._asdict(), **own._replace(curve=None)._asdict())
    attrs: dict[str, object] = {name: int(number) for name, number in numbers.items()}
    if own.curve is not None:
        attrs |= without_defaults({"alpha": 1.0}, function=own.curve.name, alpha=own.curve.alpha)
    return patch.node(OPERATOR.name, inputs, attrs, domain=DOMAIN, outputs=1 + present)


def read(node: ir.Node) -> Filter:
    numbers = {name: setting(node, name, 0) for name in Filter._fields if name in node.attributes}
    return Filter(**numbers)._replace(curve=activation.read(node) if "function" in node.attributes else None)


def _reach(layer: Layer, own: Filter) -> int:
    """How far the first tap lies before the last."""
    return (layer.size(WEIGHT) - 1) * own.dilation


def infer(call: Call) -> list[Fact]:
    (batch, tokens, _), (channels, _, taps), dtype = call.dims(), call.dims(WEIGHT), call.input(X).dtype
    length = sizes.multiply(sizes.subtract(taps, 1), call.attrs.get("dilation", 1))
    in_rows = call.attrs.get("state_in_rows")
    if call.has(PAST):
        rows, *others = call.input(PAST).dims or (None,) * 3
        length, width = others if in_rows else others[::-1]
        batch, channels = call.usually_same(batch, rows), call.usually_same(channels, width)
    if "kept" in call.attrs:
        length = sizes.least(call.attrs["kept"], sizes.add(length, tokens))
    state = (batch, length, channels) if in_rows else (batch, channels, length)
    return [Fact(dtype, (batch, tokens, channels)), Fact(dtype, state)]


def _swapped(patch: Patch, value: ir.Value) -> ir.Value:
    return patch.op("Transpose", value, perm=[0, 2, 1])


def _channels(layer: Layer, start: int) -> ir.Value:
    x, count = layer.input(X), layer.size(WEIGHT, 0)
    return x if (start, count) == (0, layer.dims(X)[-1]) else layer.patch.slice(x, 2, start, start + count)


def _gated(layer: Layer, value: ir.Value, start: int | None) -> ir.Value:
    return value if start is None else layer.patch.op("Mul", value, _channels(layer, start))


def _from(patch: Patch, value: ir.Value, start: ir.Value, end: int = _END) -> ir.Value:
    """Some of the tokens."""
    return patch.op("Slice", value, start, patch.ints([end]), patch.ints([1]))


def _rows(patch: Patch, value: ir.Value, places: ir.Value) -> ir.Value:
    return patch.op("GatherND", value, patch.unsqueeze(places, [2]), batch_dims=1)


def _without_padding(layer: Layer, sequence: ir.Value, kept: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Zeros, and then the tokens that count. Also where each new token went, and whether it counts."""
    patch, mask, zero = layer.patch, layer.input(MASK), layer.patch.ints([0])
    mask = _from(patch, mask, patch.op("Sub", patch.size(mask, 1), patch.size(layer.input(X), 1)))
    padded = patch.cast(patch.op("Equal", mask, zero), ir.DataType.INT64)
    padded = patch.op("Pad", padded, patch.op("Concat", zero, kept, zero, zero, axis=0))
    shape = patch.slice(patch.op("Shape", sequence), 0, 0, 2)
    padded, order = (patch.op("Expand", x, shape) for x in (padded, patch.count(patch.size(sequence, 1))))
    axis, counts = patch.scalar(1, ir.DataType.INT64), patch.op("Equal", padded, zero)
    places = patch.op("Add", order, patch.op("CumSum", padded, axis, reverse=1))
    places = patch.op("Where", counts, places, patch.op("CumSum", padded, axis, exclusive=1))
    counts = patch.unsqueeze(counts, [2])
    sequence = patch.op("Where", counts, sequence, patch.scalar(0, layer.dtype))
    sequence = _rows(patch, sequence, patch.op("ScatterElements", order, places, order, axis=1))
    return sequence, _from(patch, places, kept), _from(patch, counts, kept)


def _convolved(layer: Layer, sequence: ir.Value, dilation: int, left: int, right: int) -> ir.Value:
    """As an image of one row, for which onnxruntime has a kernel that works across the channels."""
    patch = layer.patch
    image = patch.op("Transpose", patch.unsqueeze(sequence, [1]), perm=[0, 3, 1, 2])
    inputs = [image, patch.unsqueeze(layer.input(WEIGHT), [2]), layer.optional(BIAS)]
    settings = {"group": layer.size(WEIGHT, 0), "dilations": [1, dilation], "pads": [0, left, 0, right]}
    image = patch.op("Transpose", patch.node("Conv", inputs, settings).outputs[0], perm=[0, 2, 3, 1])
    return patch.with_axes("Squeeze", image, [1])


def expand(layer: Layer) -> Results:
    patch, own, past, mask = layer.patch, read(layer.node), layer.optional(PAST), layer.optional(MASK)
    reach, tokens = _reach(layer, own), patch.size(layer.input(X), 1)
    sequence = _gated(layer, _channels(layer, own.start), own.before)
    length: Dim = 0
    if past is not None:
        length = layer.dims(PAST)[1 if own.state_in_rows else 2]
        sequence = patch.op("Concat", past if own.state_in_rows else _swapped(patch, past), sequence, axis=1)
    elif mask is not None or layer.is_read(1):
        length, sequence = reach, patch.op("Pad", sequence, patch.ints([0, reach, 0, 0, 0, 0]))
    if isinstance(length, int):
        kept, unused = patch.ints([length]), 0 if mask or own.first is not None else min(length, reach)
    else:
        kept, unused = patch.size(layer.input(PAST), 1 if own.state_in_rows else 2), 0
    if mask is not None:
        sequence, places, counts = _without_padding(layer, sequence, kept)
    present = _from(patch, sequence, tokens if own.kept is None else patch.ints([-own.kept]))
    # One more zero at the end gives Conv a result even where there is no token.
    y = _convolved(
        layer, sequence, own.dilation, reach - unused, own.ahead + 1 if own.first is None else reach
    )
    if mask is not None:
        y = _rows(patch, y, places)
    elif own.first is None:
        y = _from(patch, y, patch.op("Add", kept, patch.ints([own.ahead - unused])), -1)
    else:
        end = patch.op("Add", tokens, patch.ints([own.first]))
        y = patch.op("Slice", y, patch.ints([0]), end, patch.ints([1]))
        y = _from(patch, y, patch.op("Sub", patch.size(y, 1), tokens))
    if own.curve is not None:
        y = layer.narrow(activation.spell(patch, own.curve, patch.retype(y, layer.dtype, ir.DataType.FLOAT)))
    y = _gated(layer, y, own.after)
    y = y if mask is None else patch.op("Where", counts, y, patch.scalar(0, layer.dtype))
    return [y, present if own.state_in_rows else _swapped(patch, present)]


OPERATOR = LayerOperator(DOMAIN, "ShortConvolution", infer, expand, ports=Ports((MASK,), tails={PAST: 1}))


def _infer_stock(call: Call) -> list[Fact]:
    attrs, dims, past = call.attrs, call.dims(), call.input(PAST).dims
    if attrs.get("input_channels") or attrs.get("state_length") or attrs.get("state_channels_last", -1) >= 0:
        raise Unknown  # Only the CUDA kernel has these.
    reach = sizes.multiply(sizes.subtract(call.dims(WEIGHT)[-1], 1), attrs.get("dilation", 1))
    state = (dims[0], reach, *dims[2:]) if attrs.get("channels_last") else (*dims[:-1], reach)
    state = (attrs["state_window"], *state) if attrs.get("state_window") else state
    if past is not None:
        state = tuple(call.same(*pair) for pair in zip(state, past, strict=True))
    return [*like_input(call), Fact(call.input(X).dtype, state)]


def _from_stock(layer: Layer) -> Results:
    unused = dict.fromkeys(("state_window", "state_update_capacity", "state_length", "input_channels"), 0)
    unused |= {"ndim": 1, "state_channels_last": -1, "input_channel_offset": 0}
    layer.only(inputs=4, outputs=2, attributes="activation dilation channels_last", **unused)
    if len(layer.dims(X)) != 3 or len(layer.dims(WEIGHT)) != 3:
        raise Unreadable("its channels lie on several axes")
    if (function := layer.setting("activation", "none")) not in ("none", "silu", "swish"):
        raise Unreadable(f"its activation {function!r} is unknown")
    patch, in_rows, x = layer.patch, bool(layer.setting("channels_last", 0)), layer.input(X)
    curve = None if function == "none" else Curve("silu")
    own = Filter(curve=curve, dilation=layer.setting("dilation", 1), state_in_rows=in_rows)
    _ = layer.dtype, layer.size(WEIGHT, 0), _reach(layer, own)  # Ours cannot be written without these.
    inputs = [x if in_rows else _swapped(patch, x), *layer.node.inputs[WEIGHT:MASK]]
    y, present = emit(patch, inputs, own, present=True).outputs
    return [y if in_rows else _swapped(patch, y), present]


def _takes(node: ir.Node, dtype: ir.DataType) -> bool:
    own = read(node)
    is_plain = (own.dilation, own.ahead, own.kept, own.first) == (1, 0, None, None)
    return is_plain and operand(node, MASK) is None and own.curve in (None, Curve("silu"))


def _as_stock(layer: Layer) -> Results:
    """With channels first, as the CPU's kernel for channels last is slower than it and two Transposes."""
    patch, own, past = layer.patch, read(layer.node), layer.optional(PAST)
    reach, x = _reach(layer, own), _swapped(patch, _gated(layer, _channels(layer, own.start), own.before))
    length = reach if past is None else layer.size(PAST, 1 if own.state_in_rows else 2)
    if length < reach:
        raise Unreadable("its state is shorter than its taps reach")
    past = _swapped(patch, past) if past and own.state_in_rows else past
    tail = patch.slice(past, 2, length - reach, _END) if past and length > reach else past
    inputs, attrs = (
        [x, layer.input(WEIGHT), layer.optional(BIAS), tail],
        {"activation": "silu"} if own.curve else {},
    )
    y, present = patch.node(_STOCK_NAME, inputs, attrs, domain=MICROSOFT, outputs=2).outputs
    if length > reach:
        present = patch.slice(
            patch.op("Concat", past, patch.slice(x, 2, -length, _END), axis=2), 2, -length, _END
        )
    return [
        _gated(layer, _swapped(patch, y), own.after),
        _swapped(patch, present) if own.state_in_rows else present,
    ]


_stock = partial(
    LayerOperator,
    name=_STOCK_NAME,
    infer=_infer_stock,
    expand=_from_stock,
    input_axes=("b..", "...", ".", "b.."),
    ports=Ports(tails={PAST: 1}),
)
STOCK = (_stock(MICROSOFT, emit=_as_stock, takes=_takes), _stock("", since=27))
