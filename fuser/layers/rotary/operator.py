"""ai.fuser Rotary(X, cos, sin) -> Y

Its stock forms are the RotaryEmbedding of ONNX and of onnxruntime, and onnxruntime's MRotaryEmbedding. All
look up their tables by position.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.arranging import take_last
from fuser.graph.editing import Patch
from fuser.operators.layer import Layer, Results, Unreadable, setting, without_defaults
from fuser.operators.operator import MICROSOFT, LayerOperator, like_input
from matchers.interface.ports import Ports
from matchers.layers.rotary.match import USUAL_PAIRS, Pairs
from matchers.shapes.call import Call
from matchers.shapes.facts import Dims, Fact
from matchers.shapes.moves import TO_THE_END
from matchers.shapes.sizes import Dim

_ATTRIBUTES = "interleaved num_heads rotary_embedding_dim scale is_packed_batching"


class Pairing(NamedTuple):
    width: int
    """The first so many features are rotated, or the last if it is negative."""
    interleaved: int
    """One of `Pairs`."""

    @property
    def is_stock(self) -> bool:
        return self.width > 0 and self.interleaved in USUAL_PAIRS


def emit(
    patch: Patch, x: ir.Value, cos: ir.Value, sin: ir.Value, pairing: Pairing, *, broadcast: bool = False
) -> ir.Node:
    """With `broadcast`, x may be 1 on an axis on which the tables are longer."""
    flags = {"interleaved": int(pairing.interleaved), "broadcast": int(broadcast)}
    attrs = without_defaults(dict.fromkeys(flags, 0), width=pairing.width, **flags)
    return patch.node(OPERATOR.name, [x, cos, sin], attrs, domain=DOMAIN)


def read(node: ir.Node) -> Pairing:
    return Pairing(setting(node, "width"), setting(node, "interleaved", 0))


def infer(call: Call) -> list[Fact]:
    # The tables tell how long the inputs that they come from have to be.
    shapes = [call.input(index).dims for index in range(3)]
    rows = call.broadcast(*((dims or ())[:-1] for dims in shapes))
    if call.attrs.get("broadcast"):
        return [Fact(call.input(0).dtype, (*rows, call.dims()[-1]) if all(shapes) else None)]
    for own, met in zip((shapes[0] or ())[:-1], rows, strict=False):
        call.same(own, met)
    return like_input(call)


def rotated(
    patch: Patch, x: ir.Value, features: Dim, tables: list[ir.Value], entries: int, pairing: Pairing
) -> ir.Value:
    """In standard operators. All is float32, and the tables' last axis is `entries` long."""
    width = abs(pairing.width)
    if pairing.interleaved not in list(Pairs) or width % (4 if pairing.interleaved == Pairs.QUARTERS else 2):
        raise Unreadable("its features make no pairs of a known kind")
    if features != width:
        parts = [patch.slice(x, -1, 0, pairing.width), patch.slice(x, -1, pairing.width, TO_THE_END)]
        turned = pairing.width < 0
        parts[turned] = rotated(patch, parts[turned], width, tables, entries, pairing)
        return patch.op("Concat", *parts, axis=-1)
    half, pairs = width // 2, Pairs(pairing.interleaved)
    if pairs == Pairs.HALVES:
        if entries == half:
            tables = [patch.op("Concat", table, table, axis=-1) for table in tables]
        second = patch.op("Neg", patch.slice(x, -1, half, width))
        partners = patch.op("Concat", second, patch.slice(x, -1, 0, half), axis=-1)
    else:
        if entries == half:
            places = patch.ints((np.argsort(pairs.members(width)[1].ravel()) % half).tolist())
            tables = [patch.op("Gather", table, places, axis=-1) for table in tables]
        own, others = pairs.sources(width)
        swapped = patch.op("Gather", x, patch.ints(others.tolist()), axis=-1)
        partners = patch.op("Mul", swapped, patch.constant("signs", np.sign(own - others).astype(np.float32)))
        x = take_last(patch, x, width, own)
    return patch.op("Add", patch.op("Mul", x, tables[0]), patch.op("Mul", partners, tables[1]))


def expand(layer: Layer) -> Results:
    x, *tables = map(layer.wide, range(3))
    return [layer.narrow(rotated(layer.patch, x, layer.dims(0)[-1], tables, layer.size(1), read(layer.node)))]


OPERATOR = LayerOperator(DOMAIN, "Rotary", infer, expand)


def _from_stock(cos: int, positions: int, layer: Layer) -> Results:
    """Given the places of these two among the inputs."""
    has_sections = SECTIONED.describes(layer.node)
    layer.only(inputs=4, outputs=1, attributes=_ATTRIBUTES + " mrope_section mrope_layout" * has_sections)
    if layer.setting("scale", 1.0) != 1 or layer.setting("is_packed_batching", 0):
        raise Unreadable("it is scaled, or its batch is packed")
    patch, x, dims = layer.patch, layer.input(0), layer.dims(0)
    tables, ids = [layer.typed(cos + index, layer.dtype) or x for index in (0, 1)], layer.optional(positions)
    pairing = Pairing(2 * layer.size(cos), bool(layer.setting("interleaved", 0)))
    if layer.setting("rotary_embedding_dim", 0) not in (0, pairing.width):
        raise Unreadable("its tables are not as wide as what it rotates")
    if has_sections:
        tables = _by_sections(layer, tables)
    elif ids is not None:
        if len(layer.fact(positions).dims or ()) != 2:
            if layer.fact(positions).dims not in ((), (1,)):
                raise Unreadable("the shape of its positions cannot be inferred")
            ids = patch.unsqueeze(patch.op("Add", ids, patch.count(patch.size(x, len(dims) - 2))), [0])
        tables = [patch.op("Gather", table, ids) for table in tables]
    cos_, sin = (patch.unsqueeze(table, [1 if len(dims) == 4 else 2]) for table in tables)
    if len(dims) == 4:
        return emit(patch, x, cos_, sin, pairing).outputs
    is_partial = layer.setting("rotary_embedding_dim", 0) and layer.setting("num_heads", 0)
    size = layer.size(0) // layer.setting("num_heads", 0) if is_partial else pairing.width
    heads = patch.reshape(x, [0, 0, layer.size(0) // size, size])
    return [patch.reshape(emit(patch, heads, cos_, sin, pairing).outputs[0], [0, 0, layer.size(0)])]


def _by_sections(layer: Layer, tables: Sequence[ir.Value]) -> list[ir.Value]:
    """Each entry of a token's row is looked up by one of its three positions: time, height or width."""
    patch, layout, size = layer.patch, layer.setting("mrope_layout", 0), layer.size(2)
    sections = layer.node.attributes.get_ints("mrope_section", ())
    if len(sections) != 3 or min(sections) < 0 or sum(sections) != size or layout not in (0, 1):
        raise Unreadable("its sections are not three that fill its tables in a known layout")
    # Computed, as long constants would not be merged, and each layer would then look up its own rows.
    entries = patch.count(patch.ints([size]))

    def rows(axis: int) -> list[ir.Value]:
        ids = patch.op("Gather", layer.input(1), patch.scalar(axis, ir.DataType.INT64))
        return [patch.op("Gather", table, ids) for table in tables]

    found = rows(0)
    for axis in (1, 2):
        if layout:
            is_its_turn = patch.op("Equal", patch.op("Mod", entries, patch.ints([3])), patch.ints([axis]))
            taken = patch.op("And", is_its_turn, patch.op("Less", entries, patch.ints([3 * sections[axis]])))
        else:
            taken = patch.op("Greater", entries, patch.ints([sum(sections[:axis]) - 1]))
        found = [patch.op("Where", taken, *pair) for pair in zip(rows(axis), found, strict=True)]
    return found


def write_embedding(
    patch: Patch, x: ir.Value, token_axis: int, heads: int, tables: Sequence[ir.Value], pairing: Pairing
) -> ir.Value:
    """x is [batch, tokens, heads * size] or [batch, heads, tokens, size], and a table has three axes.

    The tables are computed for the tokens at hand, so each token's position is its row in them.
    """
    if not pairing.is_stock:
        raise Unreadable("RotaryEmbedding turns only the first features, and leaves each in its place")
    batch, tokens = patch.size(x, 0), patch.size(x, token_axis)
    rows = patch.op("Concat", batch, tokens, patch.ints([1]), axis=0)
    tables = [patch.reshape(patch.op("Expand", table, rows), [-1, pairing.width // 2]) for table in tables]
    # It asks for as many rows as there are tokens, even in an empty batch.
    pads = patch.op("Concat", patch.ints([0, 0]), tokens, patch.ints([0]), axis=0)
    tables = [patch.op("Pad", table, pads) for table in tables]
    starts = patch.unsqueeze(patch.op("Mul", patch.count(batch), tokens), [1])
    positions = patch.op("Add", starts, patch.count(tokens))
    attrs = {
        "interleaved": int(pairing.interleaved),
        "num_heads": heads,
        "rotary_embedding_dim": pairing.width,
    }
    return patch.node("RotaryEmbedding", [x, positions, *tables], attrs, domain=MICROSOFT).outputs[0]


def head_axis(x: Dims, table: Dims) -> int | None:
    """The axis of a rank-4 tensor along which a table is broadcast, if its layout fits."""
    padded = (1,) * (4 - len(table)) + table
    return next(
        (axis for axis in (1, 2) if len(x) == 4 and padded[axis] == 1 and isinstance(x[axis], int)), None
    )


def _as_stock(layer: Layer) -> Results:
    patch = layer.patch
    x = layer.input(0)
    pairing = read(layer.node)
    axis = head_axis(layer.dims(0), layer.dims(1))
    if axis is None or layer.size(1) != pairing.width // 2:
        raise Unreadable("its tensors are in another layout")
    tables = [layer.typed(index, layer.dtype) or x for index in (1, 2)]
    if missing := 4 - len(layer.dims(1)):
        tables = [patch.unsqueeze(table, range(missing)) for table in tables]
    if layer.setting("broadcast", 0):
        both = patch.op("Expand", tables[0], patch.op("Shape", tables[1]))
        rows = patch.slice(patch.op("Shape", both), 0, 0, 3)
        x = patch.op("Expand", x, patch.op("Concat", rows, patch.ints([1]), axis=0))
    tables, heads = [patch.with_axes("Squeeze", table, [axis]) for table in tables], layer.size(0, axis)
    if axis == 1:
        return [write_embedding(patch, x, 2, heads, tables, pairing)]
    y = write_embedding(patch, patch.reshape(x, [0, 0, heads * layer.size(0)]), 1, heads, tables, pairing)
    return [patch.reshape(y, [0, 0, heads, layer.size(0)])]


def _embedding(domain: str, name: str, cos: int, positions: int, **more: Any) -> LayerOperator:
    """They differ in the places of the tables and the positions among their inputs."""
    axes = ["bs.|b.s.", "k.|bs.", "k.|bs."]
    axes.insert(positions, ".|bs|.bs")
    more |= {"input_axes": tuple(axes), "ports": Ports(positions=positions)}
    return LayerOperator(domain, name, like_input, partial(_from_stock, cos, positions), **more)


SECTIONED = _embedding(MICROSOFT, "MRotaryEmbedding", 2, 1)
STOCK = (
    _embedding(MICROSOFT, "RotaryEmbedding", 2, 1, emit=_as_stock),
    _embedding("", "RotaryEmbedding", 1, 3, since=23),
    SECTIONED,
)
