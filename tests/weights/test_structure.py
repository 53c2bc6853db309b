"""Weights in subgraphs and functions, weights that are cut, joined or shared, and very deep chains."""

import numpy as np
import pytest
from ml_dtypes import uint4

import fuser
from tests.running import assert_close, run
from tests.weights.checking import assert_settled, fused, left, operators, preserved, stored_bytes
from tests.weights.spellings import K, N, blocked, packed, product, qdq, sub_mul, weight


@pytest.mark.parametrize("condition", [True, False])
@pytest.mark.parametrize("chain_inside", [False, True], ids=["outer-chain", "outer-codes"])
def test_if_branches_share_an_outer_weight(g, target, condition, chain_inside):
    w, x = weight(g, n=256), g.x(3, K)
    source = g.constant(w.codes.astype(uint4))
    source = source if chain_inside else blocked(g, source, w)
    branches = {}
    for name, activation in (("then_branch", "Relu"), ("else_branch", "Neg")):
        body = g.body()
        matrix = blocked(body, source, w) if chain_inside else source
        branches[name] = body.graph(body.MatMul(body.node(activation, x), body.Transpose(matrix)))
    result = fused(g.case(g.If(g.input(condition), **branches)), 2, target=target)
    assert stored_bytes(result.model) < 1.6 * w.codes.size / 2
    assert_settled(result, target=target)


def test_a_loop_body(g, target):
    matrix, body = qdq(g, weight(g, n=K)), g.body()
    body.declare(np.int64, [])
    going, state = body.declare(bool, []), body.declare(np.float32, [3, K])
    graph = body.graph(body.Identity(going), body.Tanh(body.MatMul(state, matrix)))
    fused(g.case(g.Loop(2, True, g.x(3, K), body=graph)), target=target)


def test_a_loop_variable_is_not_its_initial_value(g):
    w, x, body = weight(g), g.x(3, K), g.body()
    body.declare(np.int64, [])
    going, scales = body.declare(bool, []), body.declare(np.float32, w.scales.T.shape)
    y = body.MatMul(x, body.DequantizeLinear(w.codes.T, scales, w.zeros.T, axis=0, block_size=32))
    graph = body.graph(body.Identity(going), body.Add(scales, scales), y)
    result = preserved(g.case(*g.Loop(3, True, w.scales.T, body=graph, outputs=2)))
    assert (result.report.weights, operators(result.model)["DequantizeLinear"]) == ((), 1)


def test_a_scan_body(g, target):
    matrix, body = qdq(g), g.body()
    graph = body.graph(body.MatMul(body.declare(np.float32, [K]), matrix))
    fused(g.case(g.Scan(g.x(5, K), body=graph, num_scan_inputs=1)), target=target)


def test_nested_subgraphs(g):
    matrix, x, condition = qdq(g), g.x(3, K), g.input(True)

    def branch(depth):
        body = g.body()
        if not depth:
            return body.graph(body.MatMul(x, matrix))
        return body.graph(body.If(condition, then_branch=branch(depth - 1), else_branch=branch(0)))

    fused(g.case(g.If(condition, then_branch=branch(1), else_branch=branch(0))), 3)


def test_a_product_that_a_subgraph_reads_keeps_its_value(g):
    y, branches = g.MatMul(g.x(3, K), qdq(g)), {}
    for name in ("then_branch", "else_branch"):
        body = g.body()
        branches[name] = body.graph(body.Neg(y))
    fused(g.case(g.Add(y, g.normal(N)), g.If(g.input(True), **branches)))


@pytest.mark.parametrize("whole_layer", [False, True], ids=["dequantize", "linear"])
def test_a_local_function_called_with_two_weights(g, target, whole_layer):
    body = g.body()
    y = body.DequantizeLinear(
        body.declare(np.uint8, None), body.declare(np.float32, None), axis=0, block_size=32
    )
    y = body.MatMul(body.declare(np.float32, None), y) if whole_layer else y
    call, x = g.function("Layer", body, y), g.x(3, K)
    arguments = [(w.codes.T, w.scales.T) for w in (weight(g), weight(g))]
    outputs = [call(*pair, x) if whole_layer else g.MatMul(x, call(*pair)) for pair in arguments]
    fused(g.case(*outputs), 2, target=target)


@pytest.mark.parametrize("axis", [0, 1], ids=["along-k", "along-n"])
def test_split(g, target, axis):
    sizes = [[32, 32], [8, 16]][axis]
    parts = g.Split(qdq(g), sizes, axis=axis, outputs=2)
    fused(g.case(*(g.MatMul(g.x(3, K if axis else 32), part) for part in parts)), 2, target=target)


@pytest.mark.parametrize("axis", [0, 1], ids=["along-k", "along-n"])
@pytest.mark.parametrize("other", [{}, {"signed": True}, {"block": 16}], ids=str)
def test_concat(g, axis, other):
    matrix = g.Concat(qdq(g), qdq(g, weight(g, **other)), axis=axis)
    fused(g.case(g.MatMul(g.x(3, K if axis else 2 * K), matrix)))


def test_concat_with_a_float_weight_is_left(g):
    left(g.case(g.MatMul(g.x(3, K), g.Concat(qdq(g), g.normal(K, 8), axis=1))), "float-codes")


def test_one_weight_with_many_readers_is_stored_once(g, target):
    matrix = qdq(g, weight(g, n=256))
    case = g.case(*(g.Add(g.MatMul(g.x(rows, K), matrix), g.normal(256)) for rows in (1, 2, 3)))
    assert stored_bytes(fused(case, 3, target=target).model) <= 1.1 * stored_bytes(case.model)


def test_readers_of_one_weight_keep_their_own_scales(g, target):
    matrix, x = qdq(g), g.x(3, K)
    outputs = g.Mul(g.MatMul(x, matrix), g.normal(N)), g.MatMul(x, matrix), g.Gemm(x, matrix, alpha=3.0)
    fused(g.case(*outputs), 3, target=target)


def test_a_weight_that_is_also_an_output_stays(g):
    matrix = qdq(g)
    result = preserved(g.case(g.MatMul(g.x(3, K), matrix), matrix))
    assert result.report.count("fused") == 1


@pytest.mark.parametrize("form", [{}, {"k": 96}, {"signed": True}, {"bits": 8}], ids=str)
def test_a_tied_embedding_and_head_are_stored_once(g, target, form):
    w = weight(g, n=256, **form)
    table = blocked(g, w.codes, w)
    case = g.case(g.MatMul(g.Tanh(g.Gather(table, g.input(np.array([[3, 255, 0]])))), g.Transpose(table)))
    result = fused(case, 2, target=target)
    assert stored_bytes(result.model) < 1.6 * w.codes.size * form.get("bits", 4) / 8
    largest = max(result.model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    readers = sorted(node.op_type for node in result.model.graph.node if largest.name in node.input)
    assert readers in (["MatMulNBits", "Reshape"], ["TiledGather", "TiledMatMulNBits"])
    assert_settled(result, target=target)


def test_q_k_and_v_share_one_tiled_node(g, native):
    x = g.x(2, 3, K)
    q, k, v = (g.MatMul(x, qdq(g, weight(g, n=n))) for n in (64, 24, 8))
    case = g.case(g.Add(q, g.normal(64)), k, g.Add(v, g.normal(8)))
    result = fused(case, 3, target="fuser")
    assert operators(result.model) == {"TiledMatMulNBits": 1}
    assert_settled(result, target="fuser")


def test_siblings_of_different_forms_and_a_sibling_that_feeds_another(g, target):
    x = g.x(3, K)
    first = g.MatMul(x, qdq(g))
    wide = weight(g, bits=8, block=16)
    outputs = g.Gemm(x, qdq(g), first), g.MatMul(x, g.Transpose(blocked(g, wide.codes, wide)))
    fused(g.case(*outputs), 3, target=target)


@pytest.mark.slow
def test_a_chain_5000_nodes_deep(g):
    w = weight(g, n=4, k=32)
    codes = packed(g, w.codes)
    for _ in range(1250):
        codes = g.Transpose(g.Transpose(codes))
    matrix = sub_mul(g, codes, w)
    for _ in range(2500):
        matrix = g.Identity(matrix)
    case = product(g, matrix, 32)
    result = fuser.fuse(case.model)
    assert operators(result.model) == {"MatMulNBits": 1}
    assert_close(
        run(result.model, case.feeds), [(next(iter(case.feeds.values())) @ w.values().T).astype(np.float32)]
    )


def test_a_chain_whose_paths_double_at_every_step(g):
    w = weight(g)
    matrix = blocked(g, w.codes, w)
    for _ in range(40):
        matrix = g.Concat(*g.Split(matrix, [8, N - 8], outputs=2)[::-1], axis=0)
    fused(product(g, matrix))
