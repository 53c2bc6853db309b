"""Spellings that few exporters write, and weights that are listed though no chain leads to their reader."""

import numpy as np
import pytest

import fuser
from tests.weights.checking import fused, left, preserved
from tests.weights.spellings import K, N, packed, product, qdq, sub_mul, weight

f32, u8 = np.float32, np.uint8


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("bits", [3, 5, 8])
@pytest.mark.parametrize("horner", [False, True])
def test_a_sum_of_bit_planes(g, dtype, bits, horner):
    w, total = weight(g, bits=bits), None
    for bit in reversed(range(bits)):
        plane = g.cast(packed(g, (w.codes >> bit) & 1, bits=1), dtype)
        if horner:
            total = plane if total is None else g.Add(g.Mul(total, dtype(2)), plane)
        else:
            plane = g.Mul(plane, dtype(2**bit))
            total = plane if total is None else g.Add(total, plane)
    fused(product(g, sub_mul(g, total, w)))


@pytest.mark.parametrize("form", ["scale", "minimum", "zero", "scaled-minimum"])
def test_parameters_inside_the_blob_of_codes(g, form):
    blob = g.constant(g.rng.integers(0, 256, (2 * N, 20)).astype(u8))

    def number(at):
        return g.Mul(g.cast(g.Slice(blob, [at], [at + 1], [1]), f32), f32(0.01))

    data = g.Slice(blob, [4], [20], [1])
    q = g.cast(g.Concat(g.BitwiseAnd(data, u8(15)), g.BitShift(data, u8(4), direction="RIGHT"), axis=1), f32)
    if form == "scale":
        w = g.Mul(number(0), g.Sub(q, f32(8)))
    elif form == "minimum":
        w = g.Add(number(1), g.Mul(number(0), q))
    elif form == "zero":
        w = g.Mul(g.Sub(q, number(1)), number(0))
    else:
        w = g.Sub(g.Mul(g.Mul(number(0), number(1)), q), g.Mul(number(2), number(3)))
    assert fused(product(g, g.Reshape(w, [N, K]))).report.weights[0].bits == 4


def test_a_high_nibble_divided_as_a_float_stays_4_bits(g):
    w = weight(g)
    data = g.constant((w.codes[:, ::2] | w.codes[:, 1::2] << 4)[..., None])
    low, high = (g.cast(g.BitwiseAnd(data, u8(mask)), f32) for mask in (0x0F, 0xF0))
    result = fused(product(g, sub_mul(g, g.Concat(low, g.Div(high, f32(16)), axis=2), w)))
    assert result.report.weights[0].bits == 4


def test_a_choice_between_two_levels(g):
    w = weight(g)
    fused(product(g, g.Where(w.codes > 7, w.scales[:, :1], -w.scales[:, 1:])))


@pytest.mark.parametrize("op", ["ScatterElements", "ScatterND"])
def test_dequantized_halves_interleaved_by_scatters(g, op):
    w, result = weight(g), np.zeros((N, K), f32)
    for first in (0, 1):
        rows, columns = np.meshgrid(np.arange(N), np.arange(first, K, 2) - K, indexing="ij")
        half = g.Mul(g.cast(w.codes[:, first::2], f32), w.scales[:, :1])
        if op == "ScatterND":
            result = g.ScatterND(result, np.stack([rows, columns], -1), half)
        else:
            result = g.ScatterElements(result, columns, half, axis=1)
    fused(product(g, result))


def test_gather_elements_of_a_weight(g):
    fused(product(g, g.GatherElements(qdq(g, axis=1), np.tile(g.rng.permutation(K) - K, (N, 1)), axis=-1)))


def test_gather_nd_of_a_weight(g):
    fused(product(g, g.GatherND(qdq(g, axis=1), g.rng.permutation(N)[:, None])))


def test_scales_applied_by_einsum(g):
    w = weight(g)
    scaled = g.Einsum(w.scales.T, g.cast(w.codes.reshape(N, 2, 32), f32), equation="gn,ngk->gkn")
    fused(g.case(g.MatMul(g.x(3, K), g.Reshape(scaled, [K, N]))))


@pytest.mark.parametrize("split", [10, [4, 12, 8]])
@pytest.mark.parametrize("position", [1, -1])
def test_a_chunk_of_a_sequence(g, split, position):
    chunks = g.SplitToSequence(qdq(g), np.array(split), axis=-1)
    fused(g.case(g.MatMul(g.x(3, K), g.SequenceAt(chunks, np.array(position)))))


def test_unbind_and_stack_through_sequences(g):
    halves = g.SplitToSequence(g.Reshape(qdq(g, axis=1), [2, N // 2, K]), keepdims=0)
    first, second = (g.SequenceAt(halves, np.array(position)) for position in (0, 1))
    swapped = g.SequenceInsert(g.SequenceConstruct(first), second, np.array(-1))
    fused(product(g, g.Reshape(g.ConcatFromSequence(swapped, axis=-2, new_axis=1), [N, K])))


def test_an_einsum_that_broadcasts_the_weight_along_a_summed_axis(g):
    y = g.Einsum(g.x(3, 2, K), g.Unsqueeze(qdq(g), [0]), equation="bhk,hkn->bn")
    left(g.case(y), "unsupported-consumer")


@pytest.mark.parametrize(("dtype", "epsilon"), [(np.float16, 1e-4), (np.float32, 1e-8)])
def test_an_epsilon_on_input_scales_is_not_dropped(g, dtype, epsilon):
    w = weight(g)
    scales = g.Add(g.input((w.scales * epsilon * 100).astype(dtype)), dtype(epsilon))
    dequantized = g.DequantizeLinear(g.input(w.codes), scales, axis=1, block_size=w.block)
    left(product(g, dequantized, dtype=dtype), "input-layout")


def test_the_weight_of_an_integer_product_is_listed(g):
    x, scale, zero = g.DynamicQuantizeLinear(g.x(3, K), outputs=3)
    y = g.Mul(g.cast(g.MatMulInteger(x, weight(g).codes.T, zero, u8(8)), f32), scale)
    assert [each.status for each in fuser.explain(g.case(y).model).weights] == ["kept"]


def test_a_table_of_bytes_is_no_weight(g):
    rows = g.Gather(weight(g).codes, g.input(np.array([[1, 2]])))
    assert not preserved(g.case(g.cast(rows, f32))).report.weights


def test_an_input_zero_point_that_wraps_at_the_end_of_its_range(g):
    zero = g.cast(g.Add(g.input(u8(255)), u8(1)), f32)
    dequantized = g.Mul(g.Sub(g.cast(g.input(weight(g, bits=8).codes), f32), zero), f32(0.01))
    left(product(g, dequantized), "input-layout")


def test_an_input_zero_point_that_is_negated_and_added(g):
    w = weight(g, block=K)
    codes, zeros = (g.cast(g.input(part), f32) for part in (w.codes, w.zeros))
    fused(product(g, g.Mul(g.Add(codes, g.Neg(zeros)), g.input(w.scales))))
