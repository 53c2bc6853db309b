"""Stacked weights: one matrix for each head, all experts at once, and the experts that a router picks."""

import numpy as np
import pytest
from ml_dtypes import int4
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import fuser
from matchers.lazy import evaluate
from matchers.lazy.expr import Map
from tests.graphs import Graph
from tests.running import assert_close, run
from tests.weights.checking import assert_settled, fused, left, operators, stored_bytes
from tests.weights.spellings import K, N, pack, qdq
from tests.weights.test_codebooks import NF4

E = 4
f32 = np.float32


def stack(g, shape=(E, K, N), axis=-2, dtype=f32):
    """int4 codes in blocks of 32 along `axis`. N is a tile and a half, so matrices start inside tiles."""
    blocks = list(shape)
    blocks[axis] = -(-shape[axis] // 32)
    scales = g.rng.uniform(0.01, 0.1, blocks).astype(dtype)
    codes = g.rng.integers(-8, 8, shape).astype(int4)
    return g.DequantizeLinear(codes, scales, axis=axis % len(shape), block_size=32)


def picks(g, *shape, dtype=np.int64, declared=...):
    return g.input(g.rng.integers(-E, E, shape).astype(dtype), declared)


def rows(g, *shape):
    """Activations whose first axis is open."""
    return g.input(g.normal(*shape), ("tokens", *shape[1:]))


@pytest.mark.parametrize("shape", [(K,), (3, K), (1, 3, K), (E, 3, K), (2, E, 3, K), (2, 1, 3, K)], ids=str)
def test_a_matrix_for_each_head(g, target, shape):
    result = fused(g.case(g.MatMul(g.x(*shape), stack(g))), target=target)
    wanted = {"fuser": ("TiledStackMatMul", 1), "onnxruntime": ("MatMulNBits", E)}[target]
    assert operators(result.model)[wanted[0]] == wanted[1]
    assert_settled(result, target=target)


@pytest.mark.parametrize("heads", [1, E])
def test_an_open_number_of_heads_may_turn_out_to_be_one(g, target, heads):
    fused(g.case(g.MatMul(g.input(g.normal(heads, 3, K), ("heads", 3, K)), stack(g))), target=target)


@pytest.mark.parametrize(
    ("batch", "shape"),
    [((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 1), (2, 5)), ((1, 3), ()), ((2, 3), (2, 1))],
    ids=str,
)
def test_several_batch_axes(g, target, batch, shape):
    fused(g.case(g.MatMul(g.x(*shape, 2, K), stack(g, (*batch, K, N)))), target=target)


@pytest.mark.parametrize("shape", [(K,), (K, 3), (E, K, 3), (2, 1, K, 3)], ids=str)
def test_a_stack_on_the_left(g, target, shape):
    fused(g.case(g.MatMul(stack(g, (E, N, K), -1), g.x(*shape))), target=target)


def test_a_stack_expanded_at_run_time(g, target):
    x = rows(g, 2, E, 3, K)
    shape = g.Concat(g.Shape(x, end=2), [K, N], axis=0)
    fused(g.case(g.MatMul(x, g.Expand(stack(g), shape))), target=target)


def test_equal_matrices_are_stored_once(g, target):
    result = fused(g.case(g.MatMul(g.x(E, 3, K), g.Tile(g.Unsqueeze(qdq(g), [0]), [E, 1, 1]))), target=target)
    assert result.report.weights[0].n == N


@pytest.mark.parametrize(
    ("equation", "shape", "stored", "axis"),
    [
        ("emk,ekn->emn", (E, 3, K), (E, K, N), 1),
        ("bsek,enk->bsen", (2, 3, E, K), (E, N, K), 2),
        ("ek,kne->ne", (E, K), (K, N, E), 0),
        ("emk,ekn->emn", (1, 3, K), (E, K, N), 1),
        ("...mk,...kn->...mn", (E, 3, K), (E, K, N), 1),
        ("...ek,ekhd->...ehd", (3, E, K), (E, K, 3, 8), 1),
        ("mehk,ehkn->nme", (3, E, 2, 32), (E, 2, 32, N), 2),
        ("mk,ekn->emn", (3, K), (E, K, N), 1),
    ],
)
def test_einsum_with_a_stack(g, target, equation, shape, stored, axis):
    fused(g.case(g.Einsum(g.x(*shape), stack(g, stored, axis), equation=equation)), target=target)


@pytest.mark.parametrize(
    ("shape", "chosen"),
    [
        ((5, 1, K), (5,)),
        ((5, 1, 1, K), (5, 2)),
        ((5, 2, 3, K), (5, 2)),
        ((3, K), (2,)),
        ((K,), (2,)),
        ((2, 3, K), ()),
        ((0, 1, K), (0,)),
        ((2, 0, K), (2,)),
        ((3, 0, 1, K), (3, 0)),
    ],
    ids=str,
)
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_the_experts_that_indices_pick(g, target, shape, chosen, index_type):
    weight = g.Gather(stack(g), picks(g, *chosen, dtype=index_type, declared=[None] * len(chosen)))
    x = g.input(g.normal(*shape), (*[None] * (len(shape) - 1), K))
    assert_settled(fused(g.case(g.MatMul(x, weight)), target=target), target=target)


def test_a_router_with_two_products_of_its_choice(g, target):
    x = rows(g, 7, K)
    _, chosen = g.TopK(g.MatMul(x, g.normal(K, E)), [2], outputs=2)
    nested = g.Unsqueeze(chosen, [-1])
    up = g.MatMul(g.GatherND(stack(g, (E, 32, K), -1), nested), g.Reshape(x, [-1, 1, K, 1]))
    down = g.Transpose(g.GatherND(stack(g, (E, N, 32), -1), nested), perm=[0, 1, 3, 2])
    fused(g.case(g.MatMul(g.Transpose(g.Relu(up), perm=[0, 1, 3, 2]), down)), 2, target=target)


@pytest.mark.parametrize(
    ("equation", "shape", "chosen"),
    [
        ("tk,tnk->tn", (5, K), (5,)),
        ("tk,tank->tan", (5, K), (5, 2)),
        ("tak,tank->nat", (5, 2, K), (5, 2)),
        ("bsk,bnk->bsn", (2, 3, K), (2,)),
        ("bsk,ank->absn", (2, 3, K), (5,)),
        ("tk,nk->tn", (5, K), ()),
    ],
)
def test_einsum_with_picked_experts(g, target, equation, shape, chosen):
    weight = g.Gather(stack(g, (E, N, K), -1), picks(g, *chosen))
    fused(g.case(g.Einsum(g.x(*shape), weight, equation=equation)), target=target)


def test_gemm_with_one_picked_expert(g, target):
    weight = g.Gather(stack(g, (E, N, K), -1), picks(g))
    fused(g.case(g.Gemm(g.x(3, K), weight, g.normal(N), transB=1, alpha=0.5)), target=target)


def blocked_after(g, chosen):
    parts = g.rng.integers(0, 256, (E, K, N), np.uint8), g.normal(E, 2, N), np.full((E, 2, N), 100, np.uint8)
    return g.DequantizeLinear(*(g.Gather(part, chosen) for part in parts), axis=1, block_size=32)


def one_scale_each(g, chosen):
    codes = g.rng.integers(-128, 128, (E, K, N), np.int8)
    return g.DequantizeLinear(g.Gather(codes, chosen), g.Gather(g.normal(E), chosen), axis=0)


def unpacked_after(g, chosen):
    words = g.Gather(pack(g.rng.integers(0, 16, (E, N, K // 2, 1, 2)), 4, np.uint8), chosen)
    halves = g.BitwiseAnd(words, np.uint8(15)), g.BitShift(words, np.uint8(4), direction="RIGHT")
    codes = g.Reshape(g.Concat(*halves, axis=-1), g.Concat(g.Shape(chosen), [N, 2, 32], axis=0))
    blocks = g.Mul(g.Sub(g.cast(codes, f32), f32(8)), g.Unsqueeze(g.Gather(g.normal(E, N, 2), chosen), [-1]))
    return g.Transpose(g.Reshape(blocks, [-1, N, K]), perm=[0, 2, 1])


@pytest.mark.parametrize("spelling", [blocked_after, one_scale_each, unpacked_after])
def test_experts_that_are_dequantized_after_their_gather(g, target, spelling):
    weight = spelling(g, picks(g, 5, declared=["tokens"]))
    result = fused(g.case(g.MatMul(rows(g, 5, 1, K), weight)), target=target)
    assert result.report.weights[0].n == E * N


def mixing_other_indices(g, codes, chosen):
    return g.Mul(codes, g.Gather(g.normal(E, 1, N), picks(g, E)))


def mixing_a_scale_for_each_position(g, codes, chosen):
    return g.Mul(codes, g.normal(E, 1, N))


def mixing_by_a_transpose(g, codes, chosen):
    return g.Reshape(g.Transpose(codes, perm=[1, 0, 2]), [E, K, N])


def mixing_by_a_slice(g, codes, chosen):
    return g.Slice(codes, [-1], [-9], [0], [-1])


@pytest.mark.parametrize(
    "mix", [mixing_other_indices, mixing_a_scale_for_each_position, mixing_by_a_transpose, mixing_by_a_slice]
)
def test_a_weight_that_depends_on_more_than_its_own_index_is_left(g, target, mix):
    chosen = picks(g, E)
    case = g.case(g.MatMul(g.x(E, 1, K), mix(g, g.Gather(stack(g), chosen), chosen)))
    left(case, "unsupported-consumer", target=target)


def test_several_matrices_for_each_index_are_left(g, target):
    weight = g.Gather(stack(g, (E, 2, K, N)), picks(g, 3))
    left(g.case(g.MatMul(g.x(3, 2, 1, K), weight)), "batched", target=target)


def routed_case(g, dtype=f32):
    weight = g.Gather(stack(g, dtype=dtype), picks(g, 5))
    return g.case(g.MatMul(g.x(5, 1, K, dtype=dtype), weight))


def test_float16(g, target):
    fused(routed_case(g, np.float16), target=target)


def test_an_index_out_of_range_is_still_an_error(g, target):
    case = routed_case(g)
    model = fused(case, target=target).model
    next(iter(case.feeds.values()))[2] = E
    with pytest.raises((Fail, InvalidArgument), match=r"out of data bounds|an index must be"):
        run(model, case.feeds)


@pytest.mark.parametrize("chosen", [None, (E,)])
def test_offsets_that_need_a_correction(g, target, chosen):
    scales = g.rng.uniform(0.01, 0.1, (E, 2, 1, N)).astype(f32)
    scales[1, 0, 0, 3] = 0
    codes = g.cast(g.rng.integers(0, 16, (E, 2, 32, N), np.uint8), f32)
    weight = g.Reshape(g.Add(g.Mul(codes, scales), g.normal(E, 2, 1, N)), [E, K, N])
    weight = weight if chosen is None else g.Gather(weight, picks(g, *chosen))
    fused(g.case(g.MatMul(g.x(E, 3, K), weight)), target=target)


def test_a_stack_with_two_readers_is_stored_once(g, target):
    weight = stack(g, (E, 256, 64))
    one = fused(g.case(y := g.MatMul(g.x(E, 3, 256), weight)), target=target)
    two = fused(g.case(y, g.MatMul(g.x(2, 1, 256), g.Gather(weight, picks(g, 2)))), 2, target=target)
    assert stored_bytes(two.model) < 1.1 * stored_bytes(one.model)


def test_routing_is_refused_where_it_cannot_be_written():
    assert "router" in left(routed_case(Graph()), "target", target="migraphx").message
    g = Graph(opset=13)
    weight = g.Mul(g.cast(g.rng.integers(-8, 8, (E, K, N), np.int8), f32), g.normal(E, 1, N))
    assert "opset 14" in left(g.case(g.MatMul(g.x(2, 1, K), g.Gather(weight, picks(g, 2)))), "target").message


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("style", ["qdq", "unpack"])
def test_the_operator_unfuses_and_retargets(g, native, routed, style):
    case = routed_case(g) if routed else g.case(g.MatMul(g.x(E, 3, K), stack(g)))
    tiled, expected = fused(case, target="fuser").model, run(case.model, case.feeds)
    plain, stock = fuser.unfuse(tiled, style=style).model, fuser.fuse(tiled, target="onnxruntime").model
    again = fuser.fuse(plain, target="fuser").model
    assert {node.domain for node in plain.graph.node} == {""}
    assert operators(stock)["MatMulNBits"] == E
    assert bool(operators(stock)["NonZero"]) == routed
    assert operators(again)["TiledStackMatMul"] == 1
    for model in (plain, stock, again):
        assert_close(run(model, case.feeds), expected)


def test_many_tiny_matrices_are_left_where_each_needs_a_node(g, native):
    case = g.case(g.MatMul(g.x(16, 3, 32), stack(g, (16, 32, 8))))
    assert "slower" in left(case, "target").message
    stock = fuser.fuse(fused(case, target="fuser").model, target="onnxruntime").model
    assert_close(run(stock, case.feeds), run(case.model, case.feeds))


def test_experts_with_a_codebook(g, native):
    levels = g.Gather(NF4, g.cast(g.rng.integers(0, 16, (E, 2, 32, N), np.uint8), np.int32))
    weight = g.Reshape(g.Mul(levels, g.normal(E, 2, 1, N)), [E, K, N])
    case = g.case(g.MatMul(g.x(5, 1, K), g.Gather(weight, picks(g, 5))))
    result = fused(case, target="fuser")
    assert result.report.weights[0].bits == 4
    for model in (fuser.unfuse(result.model).model, fuser.fuse(result.model, target="onnxruntime").model):
        assert "ai.fuser" not in {node.domain for node in model.graph.node}
        assert_close(run(model, case.feeds), run(case.model, case.feeds))


def test_a_factor_per_input_channel_that_all_matrices_share(g, target):
    fused(g.case(g.MatMul(g.x(E, 3, K), g.Mul(stack(g), g.normal(K, 1)))), target=target)


def all_at_once(g, count, dtype):
    return g.case(g.MatMul(g.x(count, 1, K, dtype=dtype), stack(g, (count, K, 128), dtype=dtype)))


def picked(g, count, dtype):
    weight = g.Gather(stack(g, (count, K, 128), dtype=dtype), picks(g, 2))
    return g.case(g.MatMul(g.x(2, 1, K, dtype=dtype), weight))


def in_slices(g, count, dtype):
    x, slices = (
        g.x(1, K, dtype=dtype),
        g.Split(stack(g, (count, K, 128), dtype=dtype), outputs=count, num_outputs=count),
    )
    return g.case(*(g.MatMul(x, g.Squeeze(each, [0])) for each in slices))


@pytest.mark.parametrize("dtype", [f32, np.float16])
@pytest.mark.parametrize("build", [all_at_once, picked, in_slices])
def test_a_slab_of_one_matrix_computes_nothing_of_the_others(monkeypatch, build, dtype):
    """Real matrices take many slabs. Here each takes four."""
    case, computed, compute = build(Graph(), 8, dtype), [], evaluate._compute
    expected = fuser.fuse(case.model).model.SerializeToString()

    def noted(expr, *args):
        result = compute(expr, *args)
        computed.append(result.size * isinstance(expr, Map))
        return result

    monkeypatch.setattr(evaluate, "SLAB_ELEMENTS", 32 * K)
    monkeypatch.setattr(evaluate, "_compute", noted)
    assert fuser.fuse(case.model).model.SerializeToString() == expected
    assert max(computed) == 32 * K


@pytest.mark.parametrize("declared", [("rows", K), None], ids=str)
def test_an_expert_with_a_correction_and_no_rows(g, declared):
    scales = g.rng.uniform(0.01, 0.1, (2, 1, N)).astype(f32)
    codes = g.cast(g.rng.integers(0, 16, (2, 32, N), np.uint8), f32)
    weight = g.Reshape(g.Add(g.Mul(codes, scales), g.normal(2, 1, N)), [K, N])
    case = g.case(g.MatMul(g.input(g.normal(0, K), declared), weight))
    assert operators(fused(case, accuracy="int8").model)["Add"] == 1


@pytest.mark.parametrize("kind", ["different", "equal", "picked"])
def test_a_fused_matmul_keeps_its_transposes_and_its_factor(g, target, kind):
    weight = g.Tile(stack(g, (1, K, K), -1), [E, 1, 1]) if kind == "equal" else stack(g, (E, K, K), -1)
    weight = g.Gather(weight, picks(g, E)) if kind == "picked" else weight
    y = g.FusedMatMul(g.x(E, K, 3), weight, domain="com.microsoft", transA=1, transB=1, alpha=0.5)
    fused(g.case(y), target=target)


@pytest.mark.parametrize("chosen", [None, (E,), ()], ids=str)
def test_a_float_stack_is_quantized_on_request(g, target, chosen):
    weight = g.normal(E, 32, K) if chosen is None else g.Gather(g.normal(E, 32, K), picks(g, *chosen))
    perm = [1, 0] if chosen == () else [0, 2, 1]
    case = g.case(g.MatMul(g.x(E, 3, K), g.Transpose(weight, perm=perm)))
    result = fuser.fuse(case.model, target=target, quantize="int8", check=True)
    assert [(each.n, each.bits) for each in result.report.weights] == [(E * 32, 8)]
    assert_close(run(result.model, case.feeds), run(case.model, case.feeds), tolerance=0.02)


def test_a_stack_that_was_folded_to_float_is_recovered(g, target):
    blocks = g.rng.integers(-8, 8, (E, 2, 32, 32)).astype(f32) * g.normal(E, 2, 1, 32)
    weight = g.Gather(blocks.reshape(E, K, 32), picks(g, 5))
    assert fused(g.case(g.MatMul(g.x(5, 1, K), weight)), target=target).report.weights[0].bits == 4
