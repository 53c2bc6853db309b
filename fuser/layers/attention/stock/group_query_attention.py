"""com.microsoft GroupQueryAttention(Q, K?, V?, past_key, past_value, seqlens_k, total_length, ...).

`seqlens_k` is the last position of each sequence of the batch. The cache may be longer than that. K and V are
empty where the layer reads another's cache, and the queries are then the last positions of that.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import AttentionLayer, In, Settings, head_size
from fuser.layers.attention.stock import parts
from fuser.operators.layer import FLOAT, Layer, Results, Unreadable
from fuser.operators.operator import MICROSOFT, LayerOperator
from fuser.targets import Profile
from fuser.targets.versions import installed_release, is_newer
from matchers.graph.ops import op_of, operand
from matchers.interface.ports import CacheLayout, Ports, SizeOf
from matchers.lazy.expr import Array
from matchers.shapes import sizes
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact

INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
_ATTRIBUTES = (
    "num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved smooth_softmax"
    " causal qk_output qk_norm_epsilon q_norm_epsilon k_norm_epsilon sliding_window_cache"
)
_DEFAULTS = {
    "kv_cache_bit_width": 0,
    "k_quant_type": "NONE",
    "v_quant_type": "NONE",
}
_LONGEST_CHECKED = 8192
_GUARDS_SINCE = "1.32"
"""From which it is known to give zeros for a row that sees no key."""
HEAD_SIZES = (
    "GroupQueryAttention needs one head size, a multiple of 8, and a cache of the model's type; "
    "the attention of --target fuser does not"
)
BIDIRECTIONAL_SINCE = "1.30"
"""The first release that takes `causal=0`."""


def _release(node: ir.Node) -> str | None:
    """Earlier ones refuse the attribute, whatever its value."""
    return BIDIRECTIONAL_SINCE if "causal" in node.attributes else None


def _cache_window(node: ir.Node) -> int:
    """0 for a cache that keeps all positions."""
    return node.attributes.get_int("sliding_window_cache", 0) and node.attributes.get_int(
        "local_window_size", -1
    )


def infer(call: Call) -> list[Fact]:
    (batch, tokens, width), heads, kv_heads = call.dims(), call.attrs["num_heads"], call.attrs["kv_num_heads"]
    size = sizes.quotient(width, heads if call.has(1) else heads + 2 * kv_heads)
    result = Fact(call.input(0).dtype, (batch, tokens, sizes.multiply(heads, size)))
    new = (batch, kv_heads, tokens, size)
    if call.attrs.get("kv_cache_bit_width"):
        return [result]
    return [result, *(attention.present_fact(call, index, new, grows=False) for index in (3, 4))]


def expand(layer: Layer) -> Results:
    layer.only(inputs=12, outputs=3, attributes=_ATTRIBUTES, **_DEFAULTS)
    if layer.fact(3).dtype != layer.dtype:
        raise Unreadable("its cache is missing, or of another type than its queries")
    if layer.setting("local_window_size", -1) == 0:
        raise Unreadable("its window is empty")
    patch, heads, kv_heads = layer.patch, layer.setting("num_heads"), layer.setting("kv_num_heads")
    if layer.optional(1) is None:
        size = layer.size(0) // (heads + 2 * kv_heads)
        operands = list(patch.split(layer.input(0), [count * size for count in (heads, kv_heads, kv_heads)]))
    else:
        size, operands = layer.size(0) // heads, [layer.input(index) for index in range(3)]
    tokens, total = patch.size(layer.input(0), 1), patch.reshape(patch.cast(layer.input(6), INT64), [1])
    ends = patch.op("Add", patch.reshape(patch.cast(layer.input(5), INT64), [-1]), patch.ints([1]))
    first, past = (
        patch.op("Where", patch.op("Less", ends, count), patch.ints([0]), patch.op("Sub", ends, count))
        for count in (tokens, patch.size(layer.optional(1) or layer.input(0), 1))
    )
    positions = patch.op("Add", patch.unsqueeze(first, [1]), patch.count(tokens))
    inputs: dict[In, ir.Value | None] = dict(zip(In, operands, strict=False))
    inputs |= {
        In.BIAS: None if layer.optional(10) is None else parts.hiding_bias(layer, layer.input(10), FLOAT),
        In.SINKS: layer.typed(11),
        In.PAST_KEY: layer.input(3),
        In.PAST_VALUE: layer.input(4),
        In.PAST_LENGTHS: past,
        In.TOTAL_LENGTH: total,
    }
    if (window := _cache_window(layer.node)) < 0 or (window and layer.optional(10) is not None):
        raise Unreadable("its cache is windowed, and it has a bias or no window")
    inputs |= {In.ENDS: ends} if window else {In.KEEP: _keep(layer, positions, ends, total)}
    if layer.setting("smooth_softmax", 0) == 1 and inputs[In.SINKS] is None:
        inputs[In.SINKS] = patch.constant("sinks", np.zeros(heads, np.float32))
    width = 2 * layer.size(7) if layer.setting("do_rotary", 0) else 0
    if width and (given := layer.optional(9)) is not None:
        # A first prompt counts on from the first of them.
        counted = patch.op("Add", patch.slice(patch.reshape(given, [-1]), 0, 0, 1), patch.count(tokens))
        is_first = patch.op("Equal", tokens, total)
        positions = patch.op("Where", is_first, counted, given)
    if width:
        inputs |= {In(index): patch.op("Gather", layer.input(index), positions) for index in (7, 8)}
    settings = Settings(
        heads,
        kv_heads,
        layer.setting("scale", 0.0) or size**-0.5,
        max(layer.setting("softcap", 0.0), 0.0),
        causal=layer.setting("causal", 1),
        window=window,
        guard=int(layer.optional(10) is not None),
        crop=int(layer.optional(10) is not None),
        rotary_width=width,
        interleaved=layer.setting("rotary_interleaved", 0) if width else 0,
    )
    return attention.emit(patch, inputs, settings).outputs


def _keep(layer: Layer, positions: ir.Value, ends: ir.Value, total: ir.Value) -> ir.Value:
    """A token of a prompt that is padded on the right sees what the sequence's last real token sees."""
    patch, window = layer.patch, layer.setting("local_window_size", -1)
    keys, ends = patch.count(total), patch.reshape(ends, [-1, 1, 1, 1])
    keep = patch.op("Less", keys, ends)
    if window < 0:
        return keep
    after = patch.op("Add", patch.unsqueeze(positions, [1, 3]), patch.ints([1]))
    first = patch.op(
        "Sub", patch.op("Where", patch.op("Less", after, ends), after, ends), patch.ints([window])
    )
    return patch.op("And", keep, patch.op("Not", patch.op("Less", keys, first)))


def _lengths(node: ir.Node, inputs: Mapping[int, Array]) -> dict[int, Array]:
    """The rows of a batch differ in length only at single tokens, as a prompt's padding is unspecified."""
    (batch, tokens, _), total = inputs[0].shape, inputs[3].shape[2] + inputs.get(1, inputs[0]).shape[1]
    behind, longer = int(tokens == 1), {}
    if 0 < (window := _cache_window(node)) <= _LONGEST_CHECKED:
        # The cache drops two positions at a time, and ends up full, as its spare rows are unspecified too.
        total, behind = window + 5, 2 * behind
        shapes: dict[int, tuple[int, ...]] = {
            index: (batch, inputs[index].shape[1], window + 1, inputs[index].shape[3]) for index in (3, 4)
        }
        shapes |= {index: (total, inputs[index].shape[1]) for index in (7, 8) if index in inputs}
        longer = {
            index: np.resize(inputs[0], shape).astype(inputs[index].dtype) for index, shape in shapes.items()
        }
    last = total - 1 - np.arange(batch, dtype=np.int32) * behind
    return longer | {5: last.reshape(-1, *[1] * (inputs[5].ndim - 1)), 6: np.full_like(inputs[6], total)}


def takes(node: ir.Node, dtype: ir.DataType) -> bool:
    """Older releases hide later keys whatever the mask says, and serve only where the node does that too."""
    settings = Settings.of(node)
    ordered = settings.causal or settings.bidirectional
    fits = ordered and not settings.tokens_first and operand(node, In.PAST_LENGTHS) is not None
    return bool(fits) and operand(node, In.ENDS) is None and parts.masks_can_be_added(node, dtype)


def emit(node: Layer, profile: Profile | None = None) -> Results:
    """For onnxruntime's CPU kernel, it leaves out the nodes whose work that can do."""
    is_cpu = profile is not None and profile.runtime == "onnxruntime"
    layer = AttentionLayer.of(node)
    patch, settings = layer.patch, layer.settings
    size, value_size = (head_size(layer, index, settings.kv_heads) for index in (In.KEY, In.VALUE))
    if size != value_size or size % 8 or layer.fact(In.PAST_KEY).dtype != layer.dtype:
        raise Unreadable(HEAD_SIZES)
    turning = _turning(layer, size) if is_cpu else []
    given = [layer.input(index) for index in (In.QUERY, In.KEY, In.VALUE)]
    query, key, value = given if turning else (parts.flat_operand(layer, In(index)) for index in range(3))
    packed = _packed([query, key, value]) if is_cpu else None
    last = patch.op("Add", layer.past(), patch.op("Sub", layer.tokens(In.KEY), patch.ints([1])))
    ends = patch.cast(patch.op("Expand", last, patch.size(packed or query, 0)), INT32)
    pasts = [layer.input(In.PAST_KEY), layer.input(In.PAST_VALUE)]
    bias, release = parts.as_bias(layer), profile and (profile.release or installed_release())
    guards = is_cpu and not is_newer(_GUARDS_SINCE, release or "") and layer.dtype == FLOAT
    if guards and settings.guard and bias is not None:
        bias = patch.op("Max", bias, patch.scalar(float(FLOAT.min)))  # An older release then gives no NaN.
    inputs: list[ir.Value | None] = [packed, None, None] if packed else [query, key, value]
    inputs += [*pasts, ends, patch.cast(layer.total(), INT32), *turning, *[None] * (3 - len(turning))]
    inputs += [bias, layer.typed(In.SINKS, layer.dtype)]
    attrs = {"num_heads": settings.heads, "kv_num_heads": settings.kv_heads, "scale": settings.scale}
    attrs |= {"softcap": settings.softcap, "local_window_size": settings.window or -1}
    attrs |= {} if settings.causal else {"causal": 0}
    attrs |= {"do_rotary": 1, "rotary_interleaved": settings.interleaved} if turning else {}
    y, *presents = patch.node(OPERATOR.name, inputs, attrs, domain=MICROSOFT, outputs=3).outputs
    return [y if guards else parts.guarded(layer, y), *presents]


def _turning(layer: AttentionLayer, size: int) -> list[ir.Value]:
    """Its tables and positions, or nothing if its own rotary could differ from the layer's.

    In a first prompt it gives all sequences the positions of the first, so one table must serve the batch.
    """
    patch, pairing = layer.patch, layer.settings.pairing
    if not pairing.is_stock or pairing.width % 16 or size % 16 or layer.first_table(In.QUERY) is not In.COS:
        return []
    query, key, value, cos, sin = map(layer.dims, (In.QUERY, In.KEY, In.VALUE, In.COS, In.SIN))
    is_flat = len(query) == len(key) == len(value) == 3 and query[1] == key[1]
    if not is_flat or not cos[::2] == sin[::2] == (1, pairing.width // 2):
        return []
    source = _packed([layer.input(index) for index in range(3)]) or layer.input(In.QUERY)
    batch, tokens = patch.size(source, 0), patch.size(source, 1)
    # It asks for as many rows as there are keys.
    pads = patch.op(
        "Concat", patch.ints([0, 0]), patch.op("Sub", layer.total(), tokens), patch.ints([0]), axis=0
    )
    rows = patch.op("Concat", tokens, patch.ints([1]), axis=0)
    tables = (
        patch.op("Expand", patch.with_axes("Squeeze", x, [0]), rows)
        for x in layer.tables(In.QUERY, layer.dtype)
    )
    positions = patch.op("Expand", patch.count(tokens), patch.op("Concat", batch, tokens, axis=0))
    return [*(patch.op("Pad", table, pads) for table in tables), positions]


def _packed(values: list[ir.Value]) -> ir.Value | None:
    """The tensor that a Split cuts into just these queries, keys and values."""
    split = values[0].producer()
    if split is None or op_of(split) != "Split" or list(split.outputs) != values:
        return None
    return split.inputs[0] if split.attributes.get_int("axis", 0) in (-1, 2) else None


_AXES = ("bs.", "bm.", "bm.", "b.p.", "b.p.", "b|b.", ".", "k.", "k.", "bs", "b.st", ".")


def _cache_layout(node: ir.Node, size: SizeOf) -> CacheLayout:
    number = node.attributes.get_int
    heads, cached = number("num_heads", 0), number("kv_num_heads", 0)
    if node.inputs[1] is None:  # the first input holds the keys and the values too
        heads += 2 * cached
    head_size = (size(node.inputs[0], -1) or 0) // max(heads, 1)
    return CacheLayout(is_told_length=True, window=_cache_window(node), heads=cached, head_size=head_size)


OPERATOR = LayerOperator(
    MICROSOFT,
    "GroupQueryAttention",
    infer,
    expand,
    emit,
    takes,
    input_axes=_AXES,
    adjust=_lengths,
    release=_release,
    ports=Ports(masks=(5, 10), pasts={3: 1, 4: 2}, layout=_cache_layout, last_key=5, total=6, positions=9),
)
