"""com.microsoft EmbedLayerNormalization(ids, segments?, words, places, kinds?, gain, bias, mask?, positions?)

It sums a row of each table and normalizes that. Its other outputs are the mask's lengths, and the sum.
"""

from collections.abc import Mapping

import onnx_ir as ir

from fuser.layers.norm import operator as norm
from fuser.operators.layer import Layer, Results
from fuser.operators.operator import MICROSOFT, LayerOperator
from matchers.interface.ports import Ports, rows_of
from matchers.layers.norm.moments import Divisor
from matchers.lazy.expr import Array
from matchers.shapes.call import Call
from matchers.shapes.facts import Fact

INT32 = ir.DataType.INT32
_TABLES = {0: 2, 8: 3, 1: 4}
"""For each input of indices, the table that it picks from."""


def infer(call: Call) -> list[Fact]:
    (batch, tokens), table = call.dims(0), call.input(2)
    for index in (1, 7):
        if call.has(index):
            call.same(batch, call.dims(index)[0])
            call.same(tokens, call.dims(index)[1])
    rows = Fact(table.dtype, (batch, tokens, call.dims(2)[1]))
    return [rows, Fact(INT32, (batch,)), rows]


def expand(layer: Layer) -> Results:
    """It brings the tables out as Gathers, where a quantizer finds them."""
    layer.only(inputs=9, outputs=3, attributes="epsilon mask_index_type")
    patch, ids = layer.patch, layer.input(0)
    positions = layer.optional(8) or patch.count(patch.size(ids, 1))
    total = patch.op(
        "Add", patch.op("Gather", layer.input(2), ids), patch.op("Gather", layer.input(3), positions)
    )
    if (segments := layer.optional(1)) is not None:
        total = patch.op("Add", total, patch.op("Gather", layer.input(4), segments))
    divisor = Divisor(True, layer.setting("epsilon", 1e-12))
    (y,) = norm.emit(patch, [total, layer.wide(5), layer.wide(6)], divisor).outputs
    if (mask := layer.optional(7)) is None:
        return [y, patch.op("Expand", patch.scalar(0, INT32), patch.size(ids, 0)), total]
    ones = patch.cast(patch.op("Equal", mask, patch.scalar(1, INT32)), INT32)
    return [y, patch.with_axes("ReduceSum", ones, [1], keepdims=0), total]


def _indices(node: ir.Node, inputs: Mapping[int, Array]) -> dict[int, Array]:
    return {index: inputs[index] % len(inputs[table]) for index, table in _TABLES.items() if index in inputs}


OPERATOR = LayerOperator(
    MICROSOFT,
    "EmbedLayerNormalization",
    infer,
    expand,
    input_axes=("bs", "bs", "k.", "k.", "k.", ".", ".", "bs", "bs"),
    adjust=_indices,
    ports=Ports(masks=(7,), indices={index: rows_of(table) for index, table in _TABLES.items()}, positions=8),
)
