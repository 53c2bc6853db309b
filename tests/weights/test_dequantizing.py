"""Every affine way from codes to a weight fuses, whatever its scales and zero points are."""

import numpy as np
import pytest

from tests.weights.checking import fused, operators
from tests.weights.spellings import DEQUANTIZERS, K, N, blocked, gathered, product, sub_mul, weight


@pytest.mark.parametrize("name", DEQUANTIZERS)
def test_any_formula(g, target, name):
    w = weight(g)
    fused(product(g, DEQUANTIZERS[name](g, g.constant(w.codes), w)), target=target)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("per_channel", [False, True], ids=["per-tensor", "per-channel"])
def test_scales_without_blocks(g, target, per_channel, bits, signed):
    w = weight(g, k=100, block=100, bits=bits, signed=signed)
    index = np.s_[:, 0] if per_channel else np.s_[0, 0]
    fused(
        product(g, g.DequantizeLinear(w.codes, w.scales[index], w.zeros[index], axis=0), 100), target=target
    )


@pytest.mark.parametrize(
    ("k", "block"), [(96, 48), (100, 48), (2048, 1024), (160, 80), (33, 16), (200, 128), (7, 16), (64, 8)]
)
def test_any_block(g, target, k, block):
    w = weight(g, k=k, block=block)
    (report,) = fused(product(g, blocked(g, w.codes, w), k), target=target).report.weights
    assert (report.k, report.proof) == (k, "bit-exact")


def test_neighbouring_blocks_with_equal_scales(g):
    w = weight(g, k=128, block=16)
    w.scales[:, 1:4], w.zeros[:, 1:4] = w.scales[:, :1], w.zeros[:, :1]
    w.scales[:, 6], w.zeros[:, 6] = w.scales[:, 0], w.zeros[:, 0]
    fused(product(g, blocked(g, w.codes, w), 128))


def test_equal_scales_with_different_zero_points(g):
    w = weight(g)
    w.scales[:] = 0.125
    fused(product(g, blocked(g, w.codes, w)))


def test_zero_and_negative_scales(g, target):
    w = weight(g)
    w.scales[::2] *= -1
    w.scales[3, 1] = w.scales[5] = 0
    fused(product(g, blocked(g, w.codes, w)), target=target)


def test_quantized_scales(g, target):
    w = weight(g)
    levels = g.rng.integers(1, 256, w.scales.shape).astype(np.uint8)
    scales = g.DequantizeLinear(levels, w.scales[:, 0] / 256, axis=0)
    fused(product(g, g.DequantizeLinear(w.codes, scales, w.zeros, axis=1, block_size=32)), target=target)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_float_zero_points(g, target, bits):
    w = weight(g, bits=bits)
    w.zeros = g.rng.uniform(0, 2**bits - 1, w.zeros.shape).astype(np.float32)
    fused(product(g, sub_mul(g, w.codes, w)), target=target)


def test_float_zero_points_in_float16(g, target):
    w = weight(g, dtype=np.float16)
    w.zeros = g.rng.uniform(4, 12, w.zeros.shape).astype(np.float16)
    fused(product(g, sub_mul(g, w.codes, w), dtype=np.float16), target=target)


def test_float_zero_points_with_a_partial_block(g, target):
    w = weight(g, k=70)
    w.zeros = g.rng.uniform(0, 15, w.zeros.shape).astype(np.float32)
    fused(product(g, DEQUANTIZERS["folded"](g, w.codes, w), 70), target=target)


@pytest.mark.parametrize("flat_block", [False, True], ids=["plain", "zero-scale"])
def test_scale_and_minimum(g, target, flat_block):
    w = weight(g)
    if flat_block:
        # A block of equal values has no scale, so no zero point can give its minimum.
        w.scales[2, 1] = 0
    scaled = g.Mul(g.cast(w.codes.reshape(N, -1, 32), np.float32), w.scales[..., None])
    fused(product(g, g.Reshape(g.Add(scaled, g.normal(N, 2, 1)), [N, K])), target=target)


def test_a_zero_point_that_reaches_16(g, target):
    w = weight(g)
    w.zeros += 1
    w.zeros[0, 0], w.codes[0, :2] = 16, (0, 15)
    fused(product(g, gathered(g, w.codes, w)), target=target)


@pytest.mark.parametrize("k", [128, 112], ids=["whole-groups", "short-group"])
def test_act_order(g, target, k):
    w = weight(g, k=k)
    result = fused(product(g, gathered(g, w.codes, w, g.rng.permutation(k) // 32), k), target=target)
    g_idx = [
        name for node in result.model.graph.node if node.op_type == "MatMulNBits" for name in node.input[4:5]
    ]
    assert not any(g_idx)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("declared", [None, ["batch", "tokens", 256]], ids=["any rank", "open"])
@pytest.mark.parametrize("rows", [(2, 3), (1, 0)], ids=str)
def test_act_order_sorts_long_rows_by_elements(g, target, dtype, declared, rows):
    w = weight(g, k=256, dtype=dtype)
    matrix = g.Transpose(gathered(g, w.codes, w, g.rng.permutation(256) // 32))
    x = g.input(g.normal(*rows, 256, dtype=dtype), declared)
    assert operators(fused(g.case(g.MatMul(x, matrix)), target=target).model)["GatherElements"] == 1


def test_float16_scales_under_float32_activations(g, target):
    w = weight(g, dtype=np.float16)
    matrix = g.DequantizeLinear(w.codes, g.cast(w.scales, np.float32), w.zeros, axis=1, block_size=32)
    fused(product(g, matrix), target=target)


def test_a_float16_weight_under_float32_activations(g, target):
    # The original rounds each weight to float16, and the fused node does not.
    w = weight(g, dtype=np.float16)
    fused(product(g, g.cast(blocked(g, w.codes, w), np.float32)), target=target, tolerance=1e-3)


@pytest.mark.parametrize(
    ("signed", "zero", "kind"), [(True, 0, "none"), (False, 8, "none"), (False, 3, "integer")]
)
def test_the_cheapest_zero_point_is_chosen(g, signed, zero, kind):
    w = weight(g, signed=signed)
    w.zeros[:] = zero
    assert fused(product(g, sub_mul(g, w.codes, w))).report.weights[0].zero_point == kind


def test_int8_activations_only_when_asked(g, target):
    w = weight(g)
    case = product(g, blocked(g, w.codes, w))
    assert fused(case, target=target).report.weights[0].accuracy == "exact"
    assert fused(case, target=target, accuracy="int8", tolerance=2e-2).report.weights[0].accuracy == "int8"
