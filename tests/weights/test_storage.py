"""However the codes are stored and unpacked, the weight fuses at its own width."""

import numpy as np
import pytest
from ml_dtypes import int4, uint4

from tests.graphs import Graph
from tests.weights.checking import fused, preserved
from tests.weights.spellings import (
    EXTRACTORS,
    K,
    N,
    blocked,
    looked_up,
    pack,
    packed,
    product,
    qdq,
    sub_mul,
    weight,
)


def assert_fuses(g, codes, w):
    result = fused(product(g, sub_mul(g, codes, w)))
    (report,) = result.report.weights
    assert (report.k, report.n, report.bits, report.block_size) == (K, N, 4, 32)
    assert report.proof == "bit-exact"
    assert report.warnings == ()
    return report


@pytest.mark.parametrize("join", ["broadcast", "interleave", "concat"])
@pytest.mark.parametrize("extract", EXTRACTORS)
def test_any_arithmetic(g, extract, join):
    w = weight(g)
    assert_fuses(g, packed(g, w.codes, extract=extract, join=join), w)


@pytest.mark.parametrize(
    "layout",
    [
        {"order": [1, 0]},
        {"word": np.uint16, "extract": "div-and-mod"},
        {"word": np.uint32},
        {"word": np.uint64},
        {"word": np.uint32, "axis": 0, "order": [0, 4, 1, 5, 2, 6, 3, 7]},
    ],
    ids=["high-nibble-first", "uint16", "uint32", "uint64", "awq"],
)
def test_any_word_and_order(g, layout):
    w = weight(g)
    assert_fuses(g, packed(g, w.codes, **layout), w)


@pytest.mark.parametrize(
    "dtype", [uint4, np.uint8, np.int8, np.int32, np.int64, np.float16], ids=lambda t: t.__name__
)
def test_one_code_per_element(g, dtype):
    w = weight(g)
    report = assert_fuses(g, g.cast(w.codes.astype(dtype), np.float32), w)
    assert report.bytes_after <= report.bytes_before


def test_codes_stored_as_floats_with_no_cast(g):
    w = weight(g)
    centred = g.Sub(w.codes.astype(np.float32).reshape(N, -1, 32), w.zeros[..., None].astype(np.float32))
    fused(product(g, g.Reshape(g.Mul(w.scales[..., None], centred), [N, K])))


def test_a_lookup_table_of_nibbles(g):
    w = weight(g)
    assert_fuses(g, looked_up(g, w.codes), w)


def test_a_lookup_table_of_evenly_spaced_levels(g):
    w = weight(g)
    levels = g.Gather(np.arange(-8, 8, dtype=np.float32), g.cast(w.codes, np.int64))
    fused(product(g, g.Mul(levels, w.spread(w.scales))))


def test_sign_extension_by_where(g):
    w = weight(g, signed=True)
    nibbles = g.cast(packed(g, w.codes), np.int32)
    assert_fuses(g, g.Where(g.Greater(nibbles, np.int32(7)), g.Sub(nibbles, np.int32(16)), nibbles), w)


def test_constant_nodes_and_computed_shapes(g):
    w = weight(g)
    codes, scales = g.constant_node(w.codes), g.constant_node(w.scales)
    in_blocks = g.Concat(g.Shape(scales), g.Constant(value_ints=[-1]), axis=0)
    centred = g.Sub(g.CastLike(g.Reshape(codes, in_blocks), scales), g.Constant(value_float=8.0))
    matrix = g.Reshape(g.Mul(centred, g.Unsqueeze(scales, g.Constant(value_ints=[2]))), g.Shape(codes))
    (report,) = fused(product(g, matrix)).report.weights
    assert report.zero_point == "none"


def test_a_cast_like_the_activations(g):
    w, x = weight(g), g.x(3, K)
    fused(g.case(g.MatMul(x, g.Mul(g.CastLike(w.codes.T, x), w.spread(w.scales).T))))


@pytest.mark.parametrize("dtype", [int4, uint4, np.int8], ids=lambda t: t.__name__)
def test_a_float_weight_through_quantize_and_dequantize(g, dtype):
    w = weight(g)
    scales, zeros = g.constant(w.scales * 4), g.constant((w.zeros // 2).astype(dtype))
    codes = g.QuantizeLinear(g.normal(N, K), scales, zeros, axis=1, block_size=32)
    result = fused(product(g, g.DequantizeLinear(codes, scales, zeros, axis=1, block_size=32)))
    assert result.report.bytes_after < result.report.bytes_before / 2


@pytest.mark.parametrize("opset", [13, 17, 18, 19, 21, 23])
def test_opsets(opset):
    g = Graph(opset)
    w = weight(g, block=K)
    codes = g.cast(packed(g, w.codes, extract="div-and-mod"), np.uint8)
    case = product(g, g.DequantizeLinear(codes, w.scales.ravel(), w.zeros.ravel(), axis=0))
    model = fused(case).model
    assert {entry.domain: entry.version for entry in model.opset_import}[""] == opset
    assert model.ir_version == case.model.ir_version


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_plain_dequantize_and_matmul(g, target, signed, dtype):
    matrix = qdq(g, weight(g, signed=signed, dtype=dtype))
    fused(g.case(g.MatMul(g.x(2, 3, K, dtype=dtype), matrix)), target=target)


@pytest.mark.parametrize("bits", range(1, 9))
def test_every_width(g, target, bits):
    w = weight(g, n=32, bits=bits)
    (report,) = fused(product(g, blocked(g, w.codes, w)), target=target).report.weights
    assert report.proof == "bit-exact"
    assert report.bytes_after < w.codes.size * (0.5 if bits <= 4 else 1) * 1.6


def test_two_bit_codes_in_words(g, target):
    w = weight(g, bits=2)
    fused(product(g, sub_mul(g, packed(g, w.codes, bits=2, word=np.uint32), w)), target=target)


def gptq_with_div(g, w):
    """What the legacy torch exporter writes for `(words >> shifts) & 15` on int32."""
    words = pack(w.codes.reshape(N, -1, 8), 4, np.uint32).view(np.int32)
    shifted = g.Div(g.Unsqueeze(words, [2]), (16 ** np.arange(8)).astype(np.int32))
    return product(g, sub_mul(g, g.BitwiseAnd(shifted, np.int32(15)), w))


def test_a_truncating_div_of_negative_words_is_kept_with_a_warning(g):
    (report,) = fused(gptq_with_div(g, weight(g))).report.weights
    assert any("Div" in warning for warning in report.warnings)


def test_a_div_of_positive_words_gets_no_warning(g):
    w = weight(g)
    w.codes[:, 7::8] &= 7
    (report,) = preserved(gptq_with_div(g, w)).report.weights
    assert (report.status, report.warnings) == ("fused", ())
