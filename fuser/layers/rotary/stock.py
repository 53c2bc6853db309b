"""RotaryEmbedding, as ONNX has it and as onnxruntime has. Both look their tables up by position."""

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from fuser.graph.editing import Patch
from fuser.layers.rotary import operator as rotary
from fuser.layers.rotary.operator import Pairing
from fuser.operators.layer import Layer, Results, Unreadable
from fuser.operators.operator import MICROSOFT, LayerOperator, like_input
from matchers.interface.ports import Ports
from matchers.shapes.facts import Dims


def _expand(cos: int, positions: int, layer: Layer) -> Results:
    """Given the places of these two among the inputs."""
    layer.only(
        inputs=4, outputs=1, attributes="interleaved num_heads rotary_embedding_dim scale is_packed_batching"
    )
    if layer.setting("scale", 1.0) != 1 or layer.setting("is_packed_batching", 0):
        raise Unreadable("it is scaled, or its batch is packed")
    patch, x, dims = layer.patch, layer.input(0), layer.dims(0)
    tables, ids = [layer.typed(cos + index, layer.dtype) or x for index in (0, 1)], layer.optional(positions)
    pairing = Pairing(2 * layer.size(cos), bool(layer.setting("interleaved", 0)))
    if layer.setting("rotary_embedding_dim", 0) not in (0, pairing.width):
        raise Unreadable("its tables are not as wide as what it rotates")
    if ids is not None:
        if len(layer.fact(positions).dims or ()) != 2:
            if layer.fact(positions).dims not in ((), (1,)):
                raise Unreadable("the shape of its positions cannot be inferred")
            ids = patch.unsqueeze(patch.op("Add", ids, patch.count(patch.size(x, len(dims) - 2))), [0])
        tables = [patch.op("Gather", table, ids) for table in tables]
    cos_, sin = (patch.unsqueeze(table, [1 if len(dims) == 4 else 2]) for table in tables)
    if len(dims) == 4:
        return rotary.emit(patch, x, cos_, sin, pairing).outputs
    is_partial = layer.setting("rotary_embedding_dim", 0) and layer.setting("num_heads", 0)
    size = layer.size(0) // layer.setting("num_heads", 0) if is_partial else pairing.width
    heads = patch.reshape(x, [0, 0, layer.size(0) // size, size])
    return [patch.reshape(rotary.emit(patch, heads, cos_, sin, pairing).outputs[0], [0, 0, layer.size(0)])]


def write(
    patch: Patch, x: ir.Value, token_axis: int, heads: int, tables: Sequence[ir.Value], pairing: Pairing
) -> ir.Value:
    """x is [batch, tokens, heads * size] or [batch, heads, tokens, size], and a table has three axes.

    The tables are computed for the tokens at hand, so each token's position is its row in them.
    """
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
    return patch.node(ONNXRUNTIMES.name, [x, positions, *tables], attrs, domain=MICROSOFT).outputs[0]


def head_axis(x: Dims, table: Dims) -> int | None:
    """The axis of a rank-4 tensor along which a table is broadcast, if its layout fits."""
    padded = (1,) * (4 - len(table)) + table
    return next(
        (axis for axis in (1, 2) if len(x) == 4 and padded[axis] == 1 and isinstance(x[axis], int)), None
    )


def _emit(layer: Layer) -> Results:
    patch = layer.patch
    x = layer.input(0)
    pairing = rotary.read(layer.node)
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
        return [write(patch, x, 2, heads, tables, pairing)]
    y = write(patch, patch.reshape(x, [0, 0, heads * layer.size(0)]), 1, heads, tables, pairing)
    return [patch.reshape(y, [0, 0, heads, layer.size(0)])]


_X, _TABLE, _IDS = "bs.|b.s.", "k.|bs.", ".|bs"
ONNXRUNTIMES = LayerOperator(
    MICROSOFT,
    "RotaryEmbedding",
    like_input,
    "rotary",
    partial(_expand, 2, 1),
    _emit,
    input_axes=(_X, _IDS, _TABLE, _TABLE),
    ports=Ports(positions=1),
)
OPERATORS = (
    ONNXRUNTIMES,
    LayerOperator(
        "",
        "RotaryEmbedding",
        like_input,
        "rotary",
        partial(_expand, 1, 3),
        since=23,
        input_axes=(_X, _TABLE, _TABLE, _IDS),
        ports=Ports(positions=3),
    ),
)
