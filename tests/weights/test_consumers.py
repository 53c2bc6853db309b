"""The nodes that read a weight, and what folds in after them. No proof covers this wiring."""

import numpy as np
import pytest

from tests.weights.checking import fused, left, operators, outcomes
from tests.weights.spellings import K, N, blocked, gathered, qdq, sub_mul, weight


@pytest.mark.parametrize("shape", [(K,), (K, 5), (2, K, 5), (2, 3, K, K)], ids=str)
def test_the_weight_on_the_left(g, target, shape):
    fused(g.case(g.MatMul(qdq(g, axis=1), g.x(*shape))), target=target)


@pytest.mark.parametrize("shape", [(K,), (3, K), (2, 3, K), (4, 2, 3, K)], ids=str)
@pytest.mark.parametrize("batch", [(1,), (1, 1), (2,)], ids=str)
def test_a_weight_broadcast_over_a_batch(g, batch, shape):
    fused(g.case(g.MatMul(g.x(*shape), g.Expand(qdq(g), [*batch, K, N]))))


@pytest.mark.parametrize("declared", [("batch", "tokens", K), (None, None, None), None], ids=str)
def test_dynamic_activations(g, target, declared):
    fused(g.case(g.MatMul(g.input(g.normal(2, 3, K), declared), qdq(g))), target=target)


def test_a_dimension_with_no_name_stays_unknown_to_later_nodes(g, target):
    # Inferred as -1, it makes onnxruntime abort in Slice's shape inference.
    y = g.MatMul(g.input(g.normal(2, 3, K), ("batch", None, K)), qdq(g))
    fused(g.case(g.Slice(y, [1], [2**62], [1], [1])), target=target)


def test_no_rows(g, target):
    fused(g.case(g.MatMul(g.input(g.normal(0, K), ("rows", K)), qdq(g))), target=target)


def test_a_square_weight_is_not_transposed(g, target):
    fused(g.case(g.MatMul(g.x(K, K), qdq(g, weight(g, n=K)))), target=target)


@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("trans_b", [0, 1])
@pytest.mark.parametrize("side", ["right", "left"])
def test_gemm_transposes(g, side, trans_a, trans_b):
    if side == "right":
        a, b = g.x(*((K, 3) if trans_a else (3, K))), qdq(g, axis=trans_b)
    else:
        a, b = qdq(g, axis=1 - trans_a), g.x(*((N, K) if trans_b else (K, N)))
    fused(g.case(g.Gemm(a, b, g.normal(N), transA=trans_a, transB=trans_b, alpha=0.7, beta=-1.5)))


@pytest.mark.parametrize("shape", [None, (), (1,), (N,), (1, N), (N, 1), (N, N)], ids=str)
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (0.3, 2.0)])
def test_gemm_addends(g, shape, alpha, beta):
    addend = [] if shape is None else [g.normal(*shape)]
    fused(g.case(g.Gemm(g.x(N, K), qdq(g), *addend, alpha=alpha, beta=beta)))


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_gemm_with_a_computed_addend(g, target, beta):
    fused(g.case(g.Gemm(g.x(3, K), qdq(g), g.x(N), alpha=-2.0, beta=beta)), target=target)


@pytest.mark.parametrize(
    ("equation", "shape", "axis"),
    [
        ("mk,kn->mn", (3, K), 0),
        ("bsk,nk->bsn", (2, 3, K), 1),
        ("...k,kn->...n", (2, 3, K), 0),
        ("ij,jk", (3, K), 0),
        ("mk, kn -> nm", (3, K), 0),
        ("bks,nk->bns", (2, K, 3), 1),
        ("abk,kn->ban", (2, 3, K), 0),
    ],
)
def test_einsum(g, equation, shape, axis):
    fused(g.case(g.Einsum(g.x(*shape), qdq(g, axis=axis), equation=equation)))


def test_einsum_with_the_weight_first(g):
    fused(g.case(g.Einsum(qdq(g, axis=1), g.x(2, 3, K), equation="nk,bsk->bsn")))


@pytest.mark.parametrize(
    ("equation", "shape"),
    [("mk,kn->mk", (3, K)), ("mk,kn->n", (3, K)), ("kn,kn->n", (K, N)), ("mj,kn->mn", (3, K))],
)
def test_other_einsums_are_left(g, equation, shape):
    left(g.case(g.Einsum(g.x(*shape), qdq(g), equation=equation)), "unsupported-consumer")


@pytest.mark.parametrize("space", [(5,), (4, 5), (2, 3, 2)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_pointwise_conv(g, target, space, bias):
    kernel = g.Reshape(qdq(g, axis=1), [N, K] + [1] * len(space))
    result = fused(g.case(g.Conv(g.x(2, K, *space), kernel, *[g.normal(N)] * bias)), target=target)
    assert not operators(result.model)["Conv"]


@pytest.mark.parametrize("attributes", [{"strides": [2, 2]}, {"pads": [1, 0, 1, 0]}, {"group": 2}], ids=str)
def test_other_one_by_one_convs_keep_their_results(g, attributes):
    x = g.x(1, K * attributes.get("group", 1), 4, 5)
    case = g.case(g.Conv(x, g.Reshape(qdq(g, axis=1), [N, K, 1, 1]), g.normal(N), **attributes))
    assert outcomes(case) == ["unsupported-consumer" if "group" in attributes else "fused"]


@pytest.mark.parametrize(
    "indices",
    [np.array([[0, 5, N - 1], [5, 2, 1]]), np.array([-1, -N, 3], np.int32), np.array(7)],
    ids=["2d", "negative", "scalar"],
)
def test_embedding(g, target, indices):
    result = fused(g.case(g.Gather(qdq(g, axis=1), g.input(indices))), target=target)
    assert operators(result.model)["TiledGather" if target == "fuser" else "GatherBlockQuantized"] == 1


@pytest.mark.parametrize(
    "form",
    [{"bits": 8}, {"bits": 2}, {"k": 40, "block": 16}, {"k": 96}, {"block": K}, {"dtype": np.float16}],
    ids=str,
)
def test_embedding_forms(g, target, form):
    w = weight(g, **form)
    needs = "1.27" if target == "onnxruntime" and form == {"bits": 2} else None
    fused(g.case(g.Gather(blocked(g, w.codes, w), g.input(np.arange(N)))), target=target, needs=needs)


def test_embeddings_that_need_more_than_a_gather_keep_their_results(g, target):
    ids, shifted, shuffled = g.input(np.arange(N)), weight(g), weight(g)
    shifted.zeros = shifted.zeros + np.float32(0.3)
    tables = (
        sub_mul(g, shifted.codes, shifted),
        gathered(g, shuffled.codes, shuffled, g.rng.permutation(K) // 32),
    )
    by_column = [g.Gather(qdq(g, axis=axis), ids, axis=1) for axis in (0, 1)]
    case = g.case(*(g.Gather(table, ids) for table in tables), *by_column)
    assert outcomes(case, target=target) == ["fused", "scales-along-n", "fused", "fused"]


@pytest.mark.parametrize("shape", [(N,), (1, 1, N)], ids=str)
@pytest.mark.parametrize("bias_first", [False, True])
def test_a_bias_folds_in(g, target, shape, bias_first):
    operands = g.MatMul(g.x(2, 3, K), qdq(g)), g.normal(*shape)
    result = fused(g.case(g.Add(*operands[:: -1 if bias_first else 1])), target=target)
    assert sum(operators(result.model).values()) == 1


def test_a_column_scale_and_a_bias_fold_in(g, target):
    codes = weight(g, signed=True).codes.T
    scaled = g.Mul(g.MatMul(g.x(3, K), g.cast(codes, np.float32)), g.normal(N))
    result = fused(g.case(g.Add(scaled, g.normal(N))), target=target)
    assert sum(operators(result.model).values()) == 1


@pytest.mark.parametrize("shared", ["output", "node"])
@pytest.mark.parametrize("op", ["Add", "Mul"])
def test_nothing_folds_into_a_product_with_another_reader(g, op, shared):
    y = g.MatMul(g.x(3, K), qdq(g))
    fused(g.case(g.node(op, y, g.normal(N)), y if shared == "output" else g.Relu(y)))


@pytest.mark.parametrize("shape", [(N, 1), (N, N), (1, 1, N), (2, 1, N), ()], ids=str)
@pytest.mark.parametrize("op", ["Add", "Mul"])
def test_an_operand_along_another_axis_or_of_higher_rank(g, op, shape):
    fused(g.case(g.node(op, g.MatMul(g.x(N, K), qdq(g)), g.normal(*shape))))


def test_a_bias_after_a_weight_on_the_left_is_along_the_columns(g):
    fused(g.case(g.Add(g.MatMul(qdq(g, axis=1), g.x(K, N)), g.normal(N))))


def test_a_scale_after_a_bias_scales_the_bias_too(g, target):
    y = g.Add(g.Gemm(g.x(3, K), qdq(g), g.normal(N)), g.normal(N))
    fused(g.case(g.Sub(g.normal(N), g.Mul(y, g.normal(N)))), target=target)


def test_a_scale_is_not_folded_across_a_cast(g):
    # In float16 these scales would underflow.
    y = g.MatMul(g.x(3, K, dtype=np.float16), qdq(g, weight(g, dtype=np.float16)))
    fused(g.case(g.Mul(g.cast(y, np.float32), g.normal(N) * np.float32(1e-9))), tolerance=4e-3)


def test_a_bias_that_can_be_overridden_stays_an_input(g, target):
    bias = g.constant(g.normal(N), g.x(N))
    fused(g.case(g.Add(g.MatMul(g.x(3, K), qdq(g)), bias)), target=target)


@pytest.mark.parametrize(("indices", "shape"), [(np.int64(3), ()), (np.array([[1, 2]]), None)])
def test_an_embedding_of_a_scalar_or_of_unknown_rank(g, target, indices, shape):
    fused(g.case(g.Tanh(g.Gather(qdq(g, axis=1), g.input(indices, shape)))), target=target)


@pytest.mark.parametrize("on_left", [False, True])
@pytest.mark.parametrize("turns_weight", [0, 1])
@pytest.mark.parametrize("turns_input", [0, 1])
def test_fused_matmul(g, target, on_left, turns_weight, turns_input):
    x = g.x(2, K, 5) if on_left != turns_input else g.x(2, 5, K)
    pairs = [(x, turns_input), (qdq(g, axis=int(on_left != turns_weight)), turns_weight)][
        :: -1 if on_left else 1
    ]
    (a, trans_a), (b, trans_b) = pairs
    y = g.FusedMatMul(a, b, transA=trans_a, transB=trans_b, alpha=0.25, domain="com.microsoft")
    fused(g.case(y), target=target)
