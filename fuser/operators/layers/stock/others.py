"""Operators that onnxruntime's optimizer writes, and of which we only need the shapes."""

import onnx_ir as ir

from fuser.operators.operator import MICROSOFT, Operator
from matchers.shapes.call import Call, Unknown
from matchers.shapes.facts import Fact


def _fused_matmul(call: Call) -> list[Fact]:
    if call.attrs.get("transBatchA") or call.attrs.get("transBatchB"):
        raise Unknown
    (*left, m, k), (*right, depth, n) = (
        (*dims[:-2], dims[-1], dims[-2]) if call.attrs.get(flag) else dims
        for dims, flag in ((call.dims(0), "transA"), (call.dims(1), "transB"))
    )
    call.same(k, depth)
    return [Fact(call.input(0).dtype, (*call.broadcast(left, right), m, n))]


def _embed_layer_norm(call: Call) -> list[Fact]:
    (batch, tokens), table = call.dims(0), call.input(2)
    for index in (1, 7):
        if call.has(index):
            call.same(batch, call.dims(index)[0])
            call.same(tokens, call.dims(index)[1])
    rows = Fact(table.dtype, (batch, tokens, call.dims(2)[1]))
    return [rows, Fact(ir.DataType.INT32, (batch,)), rows]


OPERATORS = (
    Operator(MICROSOFT, "FusedMatMul", _fused_matmul),
    Operator(MICROSOFT, "EmbedLayerNormalization", _embed_layer_norm),
)
