"""Operators of onnxruntime of which we only need the shapes, the inputs' roles or a standard form."""

from dataclasses import replace

import onnx_ir as ir

from fuser.operators.layer import Layer, Results
from fuser.operators.operator import MICROSOFT, LayerOperator, Operator, like_input
from matchers.interface.ports import Ports
from matchers.shapes import sizes
from matchers.shapes.call import Call, Rule, Rules, Unknown
from matchers.shapes.computing import COMPUTE_RULES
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


def _like_standard(op: str, typed_by: int = 0) -> Rule:
    """A standard operator with something fused into it that changes no size."""
    return lambda call: [
        Fact(call.input(typed_by).dtype, dims) for dims in COMPUTE_RULES[op](replace(call, op=op))
    ]


def _group_router(call: Call) -> list[Fact]:
    scores = sizes.product(call.dims()[:-1]), call.dims(1)[0]
    return [Fact(call.input(0).dtype, scores), *[Fact(ir.DataType.FLOAT, scores)] * 2]


def _decoder_masked_attention(call: Call) -> list[Fact]:
    """It only takes a cache that it shares with its result."""
    batch, tokens, width = call.dims()
    if not call.has(2):
        width = sizes.quotient(width, 3)
    elif len(values := call.dims(2)) == 3:
        width = values[2]
    else:
        width = sizes.multiply(values[1], values[3])
    dtype = call.input(0).dtype
    caches = [Fact(dtype, call.input(index).dims) for index in (5, 6)]
    weights = Fact(dtype, (batch, call.attrs["num_heads"], tokens, None))
    return [Fact(dtype, (batch, tokens, width)), *caches, weights]


def _quantized_attention(call: Call) -> list[Fact]:
    (batch, tokens, _), dtype, past = call.dims(), call.input(3).dtype, call.input(8).dims
    present = past and (*past[:3], sizes.add(past[3], tokens), past[4])
    return [Fact(dtype, (batch, tokens, sizes.quotient(call.dims(1)[1], 3))), Fact(dtype, present)]


def _quantized_embedding(call: Call) -> list[Fact]:
    batch, tokens = call.dims()
    return [Fact(ir.DataType.FLOAT, (batch, tokens, call.dims(2)[1])), Fact(ir.DataType.INT32, (batch,))]


def _swiglu(call: Call) -> list[Fact]:
    *lead, width = call.dims()
    return [Fact(call.input(0).dtype, (*lead, width if call.has(1) else sizes.quotient(width, 2)))]


def _gated_add(layer: Layer) -> Results:
    layer.only(inputs=3, outputs=1, attributes="")
    return [layer.patch.op("Add", layer.input(0), layer.patch.op("Mul", layer.input(1), layer.input(2)))]


OPERATORS = (
    Operator(MICROSOFT, "FusedMatMul", _fused_matmul),
    LayerOperator(MICROSOFT, "GatedAdd", like_input, _gated_add),
)
_RULES: dict[str, Rule] = {
    "DynamicQuantizeMatMul": _like_standard("MatMul"),
    "MatMulIntegerToFloat": _like_standard("MatMul", typed_by=2),
    "QAttention": _quantized_attention,
    "QEmbedLayerNormalization": _quantized_embedding,
    "FusedConv": _like_standard("Conv"),
    "FusedGemm": _like_standard("Gemm"),
    "MoEGroupRouter": _group_router,
    "DecoderMaskedMultiHeadAttention": _decoder_masked_attention,
    "SwiGLU": _swiglu,
    "MatMulPacked": lambda call: [Fact(call.input(0).dtype, (*call.dims()[:-1], call.attrs["N"]))],
    "MatMulBlockQuantizedFp4Weight": lambda call: [
        Fact(call.input(0).dtype, (*call.dims()[:-1], call.dims(1)[0]))
    ],
}
RULES: Rules = {(MICROSOFT, name): rule for name, rule in _RULES.items()}
"""These are not in the registry, as we cannot tell which of their inputs are weights."""
PORTS = {
    (MICROSOFT, "QAttention"): Ports(masks=(5,), pasts={8: 1}),
}
