"""ai.fuser TiledAttention(Q, K, V, ...) -> Y, present_key?, present_value?

Its standard form repeats no keys: the query heads of a group are stacked as more rows against their key head.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from math import inf

import onnx_ir as ir

from fuser.contracts.passes import Job
from fuser.formats import DOMAIN
from fuser.graph.editing import Patch
from fuser.layers.attention import byte_rows, latent
from fuser.layers.attention.signature import (
    AttentionLayer,
    In,
    Settings,
    head_size,
    heads_apart,
    heads_together,
    width_of,
)
from fuser.layers.rotary.operator import rotated
from fuser.operators.layer import FLOAT, Layer, Results
from fuser.operators.operator import LayerOperator
from matchers.graph.ops import operand
from matchers.interface.ports import CacheLayout, Ports, SizeOf
from matchers.shapes import sizes
from matchers.shapes.call import Call
from matchers.shapes.facts import Dims, Fact
from matchers.shapes.sizes import Dim


def emit(patch: Patch, inputs: Mapping[In, ir.Value | None], settings: Settings) -> ir.Node:
    outputs = 1 if inputs.get(In.PAST_KEY) is None else 3
    listed = [inputs.get(index) for index in In]
    return patch.node(OPERATOR.name, listed, settings.attributes(), domain=DOMAIN, outputs=outputs)


def is_kept(job: Job) -> bool:
    """Whether the node may stay as it is. Otherwise it must hold no more than a stock attention can do."""
    return job.backend.layers.has_kernel(OPERATOR)


def by_heads(call: Call, index: int, heads: Dim) -> tuple[Dim, Dim, Dim, Dim]:
    """Batch, heads, tokens and size, for an operand in either layout."""
    dims = call.dims(index)
    if len(dims) == 3:
        return dims[0], heads, dims[1], sizes.quotient(dims[2], heads)
    batch, own, tokens, size = dims
    return batch, call.same(own, heads), tokens, size


def present_fact(
    call: Call, index: int, new: tuple[Dim, ...], *, tokens_first: bool = False, grows: bool = True
) -> Fact:
    """Of a past with the new positions. One that does not grow keeps a length that only a run tells."""
    past, order = call.input(index), (0, 2, 1, 3) if tokens_first else (0, 1, 2, 3)
    if past.dims is None:
        return Fact(past.dtype)
    batch, heads, length, size = (past.dims[axis] for axis in order)
    new = (*new[:3], sizes.add(new[3], byte_rows.extra_places(past.dtype)))
    total = sizes.add(length, new[2]) if grows else None
    # An empty past may have any other sizes, so the present has those of the new positions.
    usual = [call.usually_same(*pair) for pair in ((batch, new[0]), (heads, new[1]), (size, new[3]))]
    batch, heads, size = usual if call.ordinary or not grows else (new[0], new[1], new[3])
    dims = batch, heads, total, size
    return Fact(past.dtype, tuple(dims[axis] for axis in order))


def infer(call: Call) -> list[Fact]:
    heads, kv_heads = call.attrs["heads"], call.attrs["kv_heads"]
    query, key, value = (
        by_heads(call, index, count) for index, count in enumerate((heads, kv_heads, kv_heads))
    )

    def met(own: Dims, other: Dims) -> Dims:
        """The batch and the tokens of an operand, once it has met another input."""
        both = call.broadcast(own, other)
        return both if call.attrs.get("broadcast") else tuple(map(call.same, own, both))

    rows: Dims = query[::2]
    new: Dims = key[::2]
    first = In.QUERY_COS if call.has(In.QUERY_COS) else In.COS
    for table in filter(None, (call.input(index).dims for index in (first, first + 1))):
        rows = met(rows, table[:2])
    for table in filter(None, (call.input(index).dims for index in (In.COS, In.SIN))):
        new = met(new, table[:2])
    for batch in (new[0], value[0]):
        rows = met(rows, (batch, 1))
        if not call.attrs.get("broadcast"):
            call.same(rows[0], batch)
    layout = {"tokens_first": bool(call.attrs.get("tokens_first")), "grows": not call.has(In.PAST_LENGTHS)}
    presents = [
        Fact(*call.input(In.PAST_KEY + index)[:2])
        if call.has(In.PLACES)
        else present_fact(call, In.PAST_KEY + index, fresh, **layout)
        for index, fresh in enumerate(((new[0], key[1], new[1], key[3]), value))
    ]
    # The masks tell how long the inputs that they come from have to be.
    keys = (presents[0].dims or [None] * 4)[2 - layout["tokens_first"]] if call.has(In.PAST_KEY) else key[2]
    if call.has(In.TOKENS):  # Its masks are those of the padded batch.
        return [Fact(call.input(0).dtype, (*rows, sizes.multiply(heads, value[3])))]
    for mask in filter(None, (call.input(index).dims for index in (In.BIAS, In.KEEP))):
        batch, own_heads, tokens, length = (1,) * (4 - len(mask)) + mask
        call.broadcast((own_heads, length), (heads, keys or None))
        rows = met(rows, (batch, 1 if call.has(In.BOUNDS) else tokens))
    for side in filter(None, (call.input(index).dims for index in (In.MARKS, In.BOUNDS))):
        call.broadcast(side[3:], [keys or None])
        rows = met(rows, side[::2])
    width = sizes.multiply(heads, value[3])
    if call.has(In.EXPANSION):
        made = call.attrs["N"][0] if "N" in call.attrs else call.dims(In.EXPANSION)[0]
        width = sizes.add(made, sizes.multiply(heads, sizes.subtract(key[3], query[3])))
    return [Fact(call.input(0).dtype, (*rows, width)), *presents]


def expand(node: Layer) -> Results:
    layer = AttentionLayer.of(node)
    patch, settings = layer.patch, layer.settings
    query, key, value = (_operand(layer, index) for index in (In.QUERY, In.KEY, In.VALUE))
    if (packed := layer.optional(In.TOKENS)) is not None:
        query, key, value = _padded(patch, packed, (query, key, value))
    presents = []
    if layer.optional(In.PAST_KEY) is not None:
        presents = [_present(layer, In.PAST_KEY + index, new) for index, new in enumerate((key, value))]
        key, value = (_attended(layer, In.PAST_KEY + index, x) for index, x in enumerate(presents))
        if layer.optional(In.ENDS) is not None:
            presents = [_resident(layer, present) for present in presents]
    if layer.optional(In.EXPANSION) is None:
        width = width_of(layer, In.VALUE, settings.kv_heads, settings.heads)
    else:
        key, value = latent.made_by(layer, key, value)
        settings, width = (
            replace(settings, kv_heads=settings.heads),
            settings.heads * latent.sizes_of(layer)[1],
        )

    def by(heads: int, tensor: ir.Value) -> ir.Value:
        if settings.group == 1:
            return tensor
        # Not -1, which fails beside an empty axis. A computed 0 keeps an axis that is 0 already.
        rows = patch.op(
            "Div" if heads == settings.heads else "Mul", patch.size(tensor, 2), patch.ints([settings.group])
        )
        # Nor a Concat, whose computed item onnxruntime would turn into -1.
        shape = patch.op("Add", patch.op("Mul", rows, patch.ints([0, 0, 1, 0])), patch.ints([0, heads, 0, 0]))
        return patch.op("Reshape", tensor, shape)

    scores = patch.op("MatMul", by(settings.kv_heads, query), patch.op("Transpose", key, perm=[0, 1, 3, 2]))
    scores = patch.op("Mul", scores, patch.scalar(settings.scale / (settings.softcap or 1)))
    if settings.softcap:
        scores = patch.op("Mul", patch.op("Tanh", scores), patch.scalar(settings.softcap))
    masked = layer.masked(by(settings.heads, scores), settings.fill, FLOAT)
    mixed = _probabilities(layer, layer.selected(layer.in_sight(), masked, -inf, FLOAT))
    y = by(settings.heads, patch.op("MatMul", by(settings.kv_heads, mixed), value))
    y = heads_together(patch, y, width)
    if packed is not None:
        y = patch.op("GatherND", y, patch.unsqueeze(patch.op("Transpose", patch.op("NonZero", packed)), [0]))
    return [layer.narrow(y), *presents]


def _padded(patch: Patch, tokens: ir.Value, operands: Iterable[ir.Value]) -> Iterator[ir.Value]:
    """From [1, heads, packed tokens, size] to the padded batch, with zeros for its padding."""
    ones = patch.cast(tokens, ir.DataType.INT64)
    zero, one = (patch.scalar(number, ir.DataType.INT64) for number in (0, 1))
    before = patch.op("CumSum", patch.with_axes("ReduceSum", ones, [1]), zero, exclusive=1)
    picks = patch.op("Mul", patch.op("Add", before, patch.op("CumSum", ones, one)), ones)
    for each in operands:
        rows = patch.op("Pad", patch.with_axes("Squeeze", each, [0]), patch.ints([0, 1, 0, 0, 0, 0]))
        yield patch.op("Transpose", patch.op("Gather", rows, picks, axis=1), perm=[1, 0, 2, 3])


def _operand(layer: AttentionLayer, index: In) -> ir.Value:
    """float32 [batch, heads, tokens, size], rotated."""
    patch, heads = layer.patch, layer.heads(index)
    value = layer.wide(index)
    if index is not In.QUERY and (beams := layer.optional(In.BEAMS)) is not None:
        rows, beams = patch.count(patch.size(value, 0)), patch.reshape(beams, [1])
        value = patch.op("Gather", value, patch.op("Sub", rows, patch.op("Mod", rows, beams)))
    if len(layer.dims(index)) == 3:
        value = heads_apart(patch, value, heads, width_of(layer, index, heads))
    if (first := layer.first_table(index)) is None:
        return value
    tables = [patch.unsqueeze(table, [1]) for table in layer.tables(index, FLOAT)]
    return rotated(
        patch, value, head_size(layer, index, heads), tables, layer.size(first), layer.settings.pairing
    )


def _retyped(
    layer: AttentionLayer, past: int, rows: ir.Value, source: ir.DataType | None, to: ir.DataType
) -> ir.Value:
    size = layer.size(past) - extra if (extra := byte_rows.extra_places(layer.fact(past).dtype)) else 0
    return byte_rows.retyped(layer.patch, rows, source, to, size)


def _present(layer: AttentionLayer, index: int, new: ir.Value) -> ir.Value:
    patch, past, axis = layer.patch, layer.input(index), 2 - layer.settings.tokens_first
    new = _retyped(layer, index, new, FLOAT, layer.fact(index).dtype or layer.dtype)
    if is_flat := len(layer.dims(index)) == 3:
        new = heads_together(patch, new, patch.size(past, 2))
    elif layer.settings.tokens_first:
        new = patch.op("Transpose", new, perm=[0, 2, 1, 3])
    if (given := layer.optional(In.PLACES)) is not None:
        # onnxruntime's ScatterElements writes in place where its input and its output are one buffer.
        picks = patch.unsqueeze(given, [2] if is_flat else [3 - axis, 3])
        picks = patch.op("Expand", picks, patch.op("Shape", new))
        return patch.op("ScatterElements", past, picks, new, axis=axis)
    if not layer.is_shared:
        return patch.op("Concat", past, new, axis=axis)
    # A shared cache: each position takes an old entry, a new one, or zeros.
    capacity, total = patch.size(past, axis), layer.total()
    places = patch.count(patch.op("Where", patch.op("Less", capacity, total), total, capacity))
    after = patch.op("Sub", places, patch.reshape(layer.past(), [-1, 1]))
    picks = patch.op(
        "Add",
        capacity,
        patch.op("Where", patch.op("Less", after, layer.tokens(In.KEY)), after, layer.tokens(In.KEY)),
    )
    picks = patch.op("Where", patch.op("Less", after, patch.ints([0])), places, picks)
    pads = patch.ints([int(place == 4 + axis) for place in range(8)])
    pool = patch.op("Concat", past, patch.op("Pad", new, pads), axis=axis)
    others = patch.constant("others", ir.tensor([place != axis for place in range(4)]))
    spread = patch.op("Where", others, patch.op("Shape", pool), patch.ints([1]))
    picks = patch.op("Expand", patch.unsqueeze(picks, [3 - axis, 3]), spread)
    return patch.op("GatherElements", pool, picks, axis=axis)


def _resident(layer: AttentionLayer, present: ir.Value) -> ir.Value:
    """What a windowed cache keeps of its old and its new positions."""
    patch, capacity = layer.patch, layer.patch.size(layer.input(In.PAST_KEY), 2)
    first = patch.op("Sub", layer.dropped(In.ENDS), layer.dropped(In.PAST_LENGTHS))
    picks = patch.op("Add", patch.reshape(first, [-1, 1, 1, 1]), patch.unsqueeze(patch.count(capacity), [1]))
    pads = patch.op("Mul", capacity, patch.ints([0, 0, 0, 0, 0, 0, 1, 0]))
    others = patch.constant("others", ir.tensor([True, True, False, True]))
    spread = patch.op("Where", others, patch.op("Shape", present), patch.ints([1]))
    return patch.op(
        "GatherElements", patch.op("Pad", present, pads), patch.op("Expand", picks, spread), axis=2
    )


def _attended(layer: AttentionLayer, index: int, present: ir.Value) -> ir.Value:
    patch = layer.patch
    keys = _retyped(layer, index, present, layer.fact(index).dtype, FLOAT)
    if len(layer.dims(index)) == 3:
        heads = layer.settings.kv_heads
        return heads_apart(patch, keys, heads, width_of(layer, index, heads))
    keys = patch.op("Transpose", keys, perm=[0, 2, 1, 3]) if layer.settings.tokens_first else keys
    if not layer.is_shared:
        return keys
    return patch.op("Slice", keys, patch.ints([0]), layer.total(), patch.ints([2]))


def _probabilities(layer: AttentionLayer, scores: ir.Value) -> ir.Value:
    patch, sinks = layer.patch, layer.optional(In.SINKS)
    if sinks is not None:
        rows = patch.op("Concat", patch.slice(patch.op("Shape", scores), 0, 0, 3), patch.ints([1]), axis=0)
        scores = patch.op(
            "Concat", scores, patch.op("Expand", patch.reshape(sinks, [-1, 1, 1]), rows), axis=3
        )
    mixed = patch.op("Softmax", scores, axis=3)
    mixed = mixed if sinks is None else patch.slice(mixed, 3, 0, -1)
    return zero_for_nan(patch, mixed, FLOAT) if layer.settings.guard else mixed


def zero_for_nan(patch: Patch, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Not by IsNaN: WebGPU lacks it, and would copy the tensor to the CPU and back."""
    return patch.op("Where", patch.op("Equal", value, value), value, patch.scalar(0, dtype))


def _cache_layout(node: ir.Node, size: SizeOf) -> CacheLayout:
    number, is_windowed = node.attributes.get_int, operand(node, In.ENDS) is not None
    return CacheLayout(
        2 - number("tokens_first", 0),
        is_told_length=is_windowed,
        is_scattered=operand(node, In.PLACES) is not None,
        window=number("window", 0) * is_windowed,
    )


OPERATOR = LayerOperator(
    DOMAIN,
    "TiledAttention",
    infer,
    expand,
    ports=Ports(
        masks=(In.BIAS, In.KEEP, In.PAST_LENGTHS, In.TOKENS),
        pasts={In.PAST_KEY: 1, In.PAST_VALUE: 2},
        layout=_cache_layout,
        places=In.PLACES,
        start=In.PAST_LENGTHS,
        total=In.TOTAL_LENGTH,
    ),
)
