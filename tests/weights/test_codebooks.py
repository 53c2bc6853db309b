"""NF4, float4 and other tables of 16 levels, as chains and as MatMulBnb4 nodes."""

import numpy as np
import onnx
import pytest
from ml_dtypes import float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu
from onnx.reference import ReferenceEvaluator

import fuser
from fuser.operators.lowbit.matmul_bnb4 import CODEBOOKS
from tests.graphs import Graph
from tests.running import assert_close, run
from tests.weights.checking import (
    assert_settled,
    fused,
    left,
    nodes,
    operators,
    outcomes,
    preserved,
    stored_bytes,
)
from tests.weights.spellings import K, N, product, weight

pytestmark = pytest.mark.usefixtures("native")
FP4, NF4 = (np.array(book, np.float32) for book in CODEBOOKS)
E2M1 = np.arange(16, dtype=np.uint8).view(float4_e2m1fn).astype(np.float32)
WHOLE = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
TABLES = {
    "nf4": NF4,
    "fp4": FP4,
    "e2m1": E2M1,
    "sixths": E2M1 / 6,
    "whole": WHOLE,
    "three": NF4[[0, 3, 9] * 6],
}


def looked_up(g, table, w=None):
    """[n, k]"""
    w = w or weight(g, dtype=table.dtype)
    return g.Mul(g.Gather(table, g.cast(w.codes, np.int32)), w.spread(w.scales))


def bnb4(g, x, k=K, n=N, block=32, quant_type=1, codes=None, dtype=np.float32, **attributes):
    codes = g.rng.integers(0, 256, -(-n * k // 2), np.uint8) if codes is None else codes
    absmax = g.rng.uniform(0.1, 1, -(-n * k // block)).astype(dtype)
    sizes = {"K": k, "N": n, "block_size": block, "quant_type": quant_type}
    return g.MatMulBnb4(x, codes, absmax, domain="com.microsoft", **sizes, **attributes)


def attribute(model, name):
    return [onnx.helper.get_attribute_value(a) for n in nodes(model) for a in n.attribute if a.name == name]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", TABLES)
def test_a_lookup_stays_4_bits_on_our_kernel(g, name, dtype):
    result = fused(product(g, looked_up(g, TABLES[name].astype(dtype)), dtype=dtype), target="fuser")
    assert (result.report.weights[0].bits, attribute(result.model, "layout_version")) == (4, [2])
    assert_settled(result, target="fuser")


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_levels_far_from_1(g, size):
    w = weight(g)
    w.scales /= size
    fused(product(g, looked_up(g, NF4 * np.float32(size), w)), target="fuser")


def test_any_spelling_of_the_lookup(g):
    w = weight(g)
    pairs = np.stack([NF4[np.arange(256) >> 4], NF4[np.arange(256) & 15]], axis=1)
    by_byte = g.Gather(pairs, g.cast(w.codes[:, ::2] << 4 | w.codes[:, 1::2], np.int32))
    by_element = g.GatherElements(np.tile(NF4, (N, 1)), g.cast(w.codes, np.int64), axis=1)
    matrices = [g.Mul(levels, w.spread(w.scales)) for levels in (g.Reshape(by_byte, [N, K]), by_element)]
    fused(g.case(*(g.Gemm(g.x(3, K), matrix, transB=1) for matrix in matrices)), 2, target="fuser")


def test_a_level_that_first_shows_far_into_a_large_weight(g):
    w = weight(g, n=1500, k=512)
    w.codes = np.maximum(w.codes, 1)
    w.codes[1400, 7] = 0
    result = fused(product(g, looked_up(g, NF4, w), 512), target="fuser")
    assert result.report.weights[0].proof == "bit-exact"


def test_an_offset_for_each_group(g):
    w = weight(g)
    case = product(g, g.Add(looked_up(g, NF4, w), w.spread(g.normal(N, 2) / 16)))
    assert outcomes(case, target="fuser") == ["fused"]


def test_a_table_that_is_evenly_spaced_needs_no_codebook(g):
    result = fused(product(g, looked_up(g, g.rng.permutation(16).astype(np.float32) / 4)), target="fuser")
    assert attribute(result.model, "layout_version") == [1]


def test_more_than_16_levels_and_levels_that_are_not_finite(g, target):
    w = weight(g, bits=8)
    w.codes %= 17
    assert (
        "more than 16" in left(product(g, looked_up(g, g.normal(17), w)), "codebook", target=target).message
    )
    g = Graph()
    left(product(g, looked_up(g, np.where(NF4 == 1, np.inf, NF4))), "not-finite", target=target)


def test_a_codebook_under_irregular_scales_is_left_for_its_scales(g):
    left(product(g, looked_up(g, NF4, weight(g, block=2))), "irregular-scales", target="fuser")


@pytest.mark.parametrize("name", ["e2m1", "sixths", "whole"])
def test_stock_targets_get_8_bit_integers_where_those_hold_the_levels(g, name):
    assert fused(product(g, looked_up(g, TABLES[name]))).report.weights[0].bits == 8


@pytest.mark.parametrize("name", ["nf4", "fp4"])
def test_and_a_reason_where_not(g, name):
    assert "--target fuser" in left(product(g, looked_up(g, TABLES[name])), "codebook").advice


@pytest.mark.parametrize("scales", ["e4m3", "e8m0"])
def test_float4_codes(target, scales):
    """NVFP4 and MXFP4. onnxruntime cannot run them on a CPU, so the answer is worked out here."""
    g, block = Graph(opset=24), 16 if scales == "e4m3" else 32
    codes = g.rng.integers(0, 16, (N, K), np.uint8).view(float4_e2m1fn)
    stored = g.rng.uniform(0.1, 9, (N, K // block)).astype(float8_e4m3fn if block == 16 else float8_e8m0fnu)
    overall = np.float32(0.0137 if block == 16 else 1)
    scale = g.DequantizeLinear(stored, overall) if block == 16 else stored
    case = product(g, g.DequantizeLinear(codes, scale, axis=1, block_size=block, output_dtype=1))
    matrix = codes.astype(np.float32) * np.repeat(stored.astype(np.float32) * overall, block, axis=1)
    result = fuser.fuse(case.model, target=target)
    (report,) = result.report.weights
    assert (report.status, report.proof, report.bits) == ("fused", "bit-exact", 4 if target == "fuser" else 8)
    assert_close(run(result.model, case.feeds), [next(iter(case.feeds.values())) @ matrix.T])


@pytest.mark.parametrize("accuracy", ["int16", "int8"])
@pytest.mark.parametrize("name", ["nf4", "fp4", "e2m1", "sixths", "whole"])
def test_an_integer_mode_never_rounds_a_level(g, name, accuracy):
    options, rounds = {"target": "fuser", "accuracy": accuracy}, name in ("nf4", "fp4")
    result = fused(product(g, looked_up(g, TABLES[name])), tolerance=None if rounds else 2e-2, **options)
    (report,) = result.report.weights
    assert (
        report.accuracy
        == attribute(result.model, "accuracy")[0].decode()
        == ("exact" if rounds else accuracy)
    )
    assert any("would round the levels" in warning for warning in report.warnings) == rounds
    assert_settled(result, **options)


@pytest.mark.parametrize("accuracy", [None, "int8"])
@pytest.mark.parametrize("name", ["nf4", "e2m1"])
def test_a_tied_embedding_is_stored_once(g, name, accuracy):
    table = looked_up(g, TABLES[name], weight(g, n=32))
    case = g.case(g.Gather(table, g.input(np.array([[1, -1, 5]]))), g.Gemm(g.x(3, K), table, transB=1))
    result = fused(case, 2, target="fuser", accuracy=accuracy, tolerance=accuracy and 2e-2)
    assert stored_bytes(result.model) == 32 * K // 2 + 32 * 2 * 4


def test_siblings_are_joined_only_if_their_codebooks_agree(g):
    x = g.x(3, K)
    case = g.case(*(g.Gemm(x, looked_up(g, table), transB=1) for table in (NF4, FP4, NF4)))
    assert sorted(attribute(fused(case, 3, target="fuser").model, "N")) == [[N], [N, N]]


def test_a_layer_product_carries_its_codebook(g):
    x = g.x(3, K)
    gate, up = bnb4(g, x, n=K), bnb4(g, x, n=K)
    case = g.case(g.Add(bnb4(g, g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), n=K, quant_type=0), x))
    result = preserved(case, target="fuser")
    assert operators(result.model) == {"TiledLayerMatMul": 2}
    assert_settled(result, target="fuser")
    assert_close(run(fuser.unfuse(result.model).model, case.feeds), run(case.model, case.feeds))


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize(("k", "n", "block"), [(64, 24, 64), (96, 5, 64), (40, 7, 32), (32, 9, 256)])
def test_a_matmul_bnb4_node(g, quant_type, k, n, block):
    case = g.case(g.Add(bnb4(g, g.x(2, 3, k), k, n, block, quant_type), g.normal(n)))
    result = preserved(case, target="fuser")
    (report,) = result.report.weights
    assert (report.status, report.proof, report.bits) == ("rewritten", "bit-exact", 4)
    assert not operators(result.model).keys() & {"MatMulBnb4", "Add"}


def test_on_a_stock_target_it_is_listed_and_fails_strict(g):
    case = g.case(bnb4(g, g.x(3, K)))
    assert "expands the weight on every run" in left(case, "codebook").message
    with pytest.raises(fuser.FuserError, match="strict"):
        fuser.fuse(case.model, strict=True)


def test_a_target_whose_matmul_bnb4_is_fast_gets_one_and_keeps_it(g):
    result = preserved(product(g, looked_up(g, NF4)), target="cuda")
    assert (result.report.weights[0].status, operators(result.model)) == ("fused", {"MatMulBnb4": 1})
    assert fuser.fuse(result.model, target="cuda", strict=True).report.weights[0].status == "kept"


ODD_NODES = {
    "irregular-scales": lambda g: bnb4(g, g.x(3, 33), 33, 5),
    "input-layout": lambda g: bnb4(g, g.x(3, K), codes=g.input(g.rng.integers(0, 256, N * K // 2, np.uint8))),
}


@pytest.mark.parametrize("code", ODD_NODES)
def test_a_node_that_cannot_be_tiled_is_left_and_still_unfuses(g, target, code):
    case = g.case(ODD_NODES[code](g))
    assert outcomes(case, target=target) == [code]
    plain = fuser.unfuse(case.model).model
    assert "MatMulBnb4" not in operators(plain)
    assert_close(run(plain, case.feeds), run(case.model, case.feeds))


def test_without_trans_b_it_follows_the_specification(g, target):
    """onnxruntime's CPU kernel does not, so the transposed node gives the weight."""
    other = Graph()
    whole = other.case(bnb4(other, other.input(np.eye(K, dtype=np.float32))))
    case = g.case(bnb4(g, g.input(np.eye(N, dtype=np.float32)), transB=0))
    assert fuser.fuse(case.model, target=target).report.weights[0].reason.code == "scales-along-n"
    assert_close(run(fuser.unfuse(case.model).model, case.feeds), [run(whole.model, whole.feeds)[0].T])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_type": 2}, "attribute quant_type: expected 0 to 1, found 2"),
        ({"block": 24}, "attribute block_size"),
        ({"codes": np.zeros(9, np.uint8)}, "input B .*expected 768 elements, found 9"),
        ({"dtype": np.float16}, "input absmax .*expected type float32"),
    ],
)
def test_an_invalid_node_is_one_line(g, changes, message):
    with pytest.raises(fuser.FuserError, match=f"MatMulBnb4 node .*{message}"):
        fuser.fuse(g.case(bnb4(g, g.x(3, K), **changes)).model)


@pytest.mark.parametrize("style", ["qdq", "unpack"])
@pytest.mark.parametrize("tiled", [False, True])
def test_unfuse_and_fuse_again(g, style, tiled):
    case = g.case(bnb4(g, g.x(3, K)))
    direct, expected = fuser.fuse(case.model, target="fuser").model, run(case.model, case.feeds)
    plain = fuser.unfuse(direct if tiled else case.model, style=style).model
    assert_close(ReferenceEvaluator(plain).run(None, case.feeds), expected)
    again = fuser.fuse(plain, target="fuser").model
    assert (operators(again), stored_bytes(again)) == (operators(direct), stored_bytes(direct))
    assert_close(run(again, case.feeds), expected)


@pytest.mark.parametrize(
    ("name", "operator"), [("nf4", "MatMulBnb4"), ("fp4", "MatMulBnb4"), ("e2m1", "MatMulNBits")]
)
@pytest.mark.parametrize("k", [64, 72])
def test_a_tiled_model_moves_to_the_stock_target(g, name, operator, k):
    case = g.case(g.Gemm(g.x(3, k), looked_up(g, TABLES[name], weight(g, k=k)), g.normal(N), transB=1))
    result = fuser.fuse(fuser.fuse(case.model, target="fuser").model)
    assert (result.report.weights[0].proof, operators(result.model)[operator]) == ("bit-exact", 1)
    assert "ai.fuser" not in [opset.domain for opset in result.model.opset_import]
    assert_close(run(result.model, case.feeds), run(case.model, case.feeds))


def test_but_not_with_a_table_of_its_own(g):
    tiled = fuser.fuse(product(g, looked_up(g, g.normal(16))).model, target="fuser").model
    assert "`unfuse` writes it" in fuser.fuse(tiled).report.weights[0].reason.message


@pytest.mark.parametrize("name", ["nf4", "e2m1"])
def test_experts_that_a_router_picks(g, name):
    stack = g.Transpose(g.Reshape(looked_up(g, TABLES[name], weight(g, n=4 * N)), [4, N, K]), perm=[0, 2, 1])
    case = g.case(g.MatMul(g.x(2, 3, K), g.Gather(stack, g.input(np.array([3, 1])))))
    tiled = preserved(case, target="fuser").model
    assert (operators(tiled), attribute(tiled, "layout_version")) == ({"TiledStackMatMul": 1}, [2])
    for model in (fuser.fuse(tiled, strict=True).model, fuser.unfuse(tiled).model):
        assert_close(run(model, case.feeds), run(case.model, case.feeds))
