"""A factor for each input channel, as AWQ and SmoothQuant leave it, moves to the activations."""

import numpy as np
import pytest

from fuser.operators.lowbit.matmul_bnb4 import CODEBOOKS
from tests.weights.checking import assert_settled, fused, left, operators, stored_bytes
from tests.weights.spellings import K, N, product, qdq, weight


def factors(g, dtype=np.float32):
    return (np.exp(g.normal(K)) * g.rng.choice([-1, 1], K)).astype(dtype)


def floats(g, w):
    return g.cast(w.codes, np.float32)


SPELLINGS = {
    "times": lambda g, w, f: g.Mul(f, qdq(g, w, axis=1)),
    "over": lambda g, w, f: g.Div(qdq(g, w, axis=1), f),
    "twice": lambda g, w, f: g.Div(g.Mul(qdq(g, w, axis=1), f), factors(g)),
    "transposed": lambda g, w, f: g.Transpose(g.Mul(qdq(g, w), f[:, None])),
    "on the codes": lambda g, w, f: g.Mul(g.Mul(floats(g, w), f), w.spread(w.scales)),
    "on the scales": lambda g, w, f: g.Mul(floats(g, w), g.Div(w.spread(w.scales), f)),
    "after an offset": lambda g, w, f: g.Mul(g.Add(qdq(g, w, axis=1), w.spread(g.normal(N, 2) / 8)), f),
    "in groups": lambda g, w, f: g.Reshape(
        g.Mul(g.Mul(g.Reshape(floats(g, w), [N, 2, 32]), w.scales[..., None]), f.reshape(2, 32)), [N, K]
    ),
    "as the only scale": lambda g, w, f: g.DequantizeLinear(w.codes, f, axis=1),
    "with zeros": lambda g, w, f: g.Mul(qdq(g, w, axis=1), np.where(np.arange(K) % 5, f, 0)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_moves(g, target, spelling):
    result = fused(product(g, SPELLINGS[spelling](g, weight(g), factors(g))), target=target)
    (report,) = result.report.weights
    assert report.bits == 4
    assert "a factor per input channel moved off the weight" in report.moves
    assert_settled(result, target=target)


def test_with_scattered_groups_and_the_weight_on_the_left(g, target):
    matrix = g.Gather(qdq(g, weight(g, k=48, block=24), axis=1), g.rng.permutation(48), axis=1)
    fused(g.case(g.MatMul(g.Mul(matrix, factors(g)[:48]), g.x(48, 3))), target=target)


def test_with_a_codebook(g, native):
    w = weight(g)
    levels = g.Gather(np.array(CODEBOOKS[1], np.float32), g.cast(w.codes, np.int32))
    fused(product(g, g.Div(g.Mul(levels, w.spread(w.scales)), factors(g))), target="fuser")


@pytest.mark.parametrize(("size", "scale"), [(300, 1e-4), (1e-3, 1e3)], ids=["overflow", "underflow"])
def test_float16_activations_meet_it_in_float32(g, target, size, scale):
    w = weight(g, dtype=np.float16)
    w.scales = (w.scales * 16 * scale).astype(np.float16)
    matrix = g.Mul(qdq(g, w), (g.rng.uniform(0.5, 1, (K, 1)) * size).astype(np.float16))
    x = g.input((g.normal(3, K) * size).astype(np.float16))
    fused(g.case(g.MatMul(x, matrix)), target=target)


def test_readers_of_one_activation_share_only_an_equal_factor(g, target):
    x, first, second = g.x(3, K), factors(g)[:, None], factors(g)[:, None]
    scaled = [g.MatMul(x, g.Mul(qdq(g), f)) for f in (first, second, first)]
    result = fused(g.case(*scaled, g.MatMul(x, qdq(g)), g.Relu(x)), 4, target=target)
    assert operators(result.model)["Mul"] == 2


def test_an_embedding_and_heads_with_other_factors_share_their_codes(g, target):
    table, ids = qdq(g, weight(g, n=256), axis=1), g.input(np.array([3, 0]))
    heads = [g.Gemm(g.x(3, K), matrix, transB=1) for matrix in (g.Mul(table, factors(g)), table)]
    case = g.case(g.Gather(g.Div(table, factors(g)), ids), *heads)
    assert stored_bytes(fused(case, 3, target=target).model) < 1.2 * stored_bytes(case.model)


@pytest.mark.parametrize("value", [0, np.nan, 1e-36])
def test_a_divisor_that_leaves_the_range(g, value):
    f = factors(g)
    f[5] = value
    left(product(g, g.Div(qdq(g, axis=1), f)), "irregular-scales")


def test_an_offset_that_comes_after_it(g):
    w = weight(g)
    matrix = g.Add(g.Mul(qdq(g, w, axis=1), factors(g)), w.spread(g.normal(N, 2)))
    left(product(g, matrix), "irregular-scales")


def test_a_factor_that_differs_in_one_far_row(g):
    f = np.tile(g.normal(512), (1500, 1))
    f[1400, 9] += 1
    left(product(g, g.Mul(qdq(g, weight(g, n=1500, k=512), axis=1), f), 512), "irregular-scales")
