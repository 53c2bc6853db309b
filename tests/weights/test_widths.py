"""Codes of 3, 5 and 6 bits stay that narrow on our own target, and are widened everywhere else."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import fuser
from fuser.formats import SPLIT_BITS, pack_bits, unpack_bits
from tests.kernels.weights import error, tolerance
from tests.layers import experts
from tests.layers.comparing import feeds_of
from tests.running import assert_close, run
from tests.weights.checking import assert_settled, fused, nodes, operators
from tests.weights.spellings import DEQUANTIZERS, blocked, packed, product, sub_mul, weight

pytestmark = pytest.mark.usefixtures("native")
every_width = pytest.mark.parametrize("bits", SPLIT_BITS)
DATA = Path(__file__).parents[1] / "kernels/data"


def widths(model):
    return {a.i for node in nodes(model) for a in node.attribute if a.name.endswith("bits")}


def with_zero_points(g, bits, kind, **sizes):
    w = weight(g, bits=bits, signed=kind == "none", **sizes)
    if kind == "none":
        w.zeros[...] = 0
    elif kind == "float":
        w.zeros = g.rng.uniform(0, 2**bits - 1, w.zeros.shape).astype(np.float32)
    return w


def form_of(result):
    (found,) = result.report.weights
    return found.bits, found.zero_point


@every_width
@pytest.mark.parametrize("count", [0, 1, 13, 64])
def test_packed_codes_follow_each_other_bit_by_bit(bits, count):
    codes = np.random.default_rng(0).integers(0, 2**bits, (3, count), np.uint8)
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little").reshape(3, count * bits)
    np.testing.assert_array_equal(pack_bits(codes, bits), np.packbits(stream, axis=-1, bitorder="little"))
    np.testing.assert_array_equal(unpack_bits(pack_bits(codes, bits), bits)[:, :count], codes)


@pytest.mark.slow
@every_width
@pytest.mark.parametrize("kind", ["none", "packed", "float"])
def test_the_width_survives_every_way_out_and_back(g, bits, kind):
    case = product(g, sub_mul(g, (w := with_zero_points(g, bits, kind, k=96)).codes, w), 96)
    ours, expected = fused(case, target="fuser"), run(case.model, case.feeds)
    assert widths(ours.model) == {bits}
    assert_settled(ours, target="fuser")
    stock = fuser.fuse(ours.model, target="onnxruntime").model
    assert widths(stock) == widths(fused(case).model) <= {4, 8}
    others = [fuser.unfuse(ours.model, style=style).model for style in ("qdq", "unpack")]
    for model in (stock, *others):
        assert not operators(model)["TiledMatMulNBits"]
        assert_close(run(model, case.feeds), expected)
    for model in others:
        assert form_of(fuser.fuse(model, target="fuser")) == form_of(ours)


@every_width
def test_codes_that_are_packed_in_words(g, bits):
    w = weight(g, k=960, bits=bits)
    case = product(g, blocked(g, packed(g, w.codes, bits=bits, word=np.uint32), w), 960)
    assert widths(fused(case, target="fuser").model) == {bits}


@every_width
def test_zero_points_that_are_folded_into_the_codes(g, bits):
    w = weight(g, bits=bits)
    assert widths(fused(product(g, DEQUANTIZERS["folded"](g, w.codes, w)), target="fuser").model) == {bits}


@every_width
def test_floats_are_recovered_with_their_negative_scales(g, bits):
    w = with_zero_points(g, bits, "none", k=256, block=128)
    w.codes[:, ::128], w.scales[::2] = -(2 ** (bits - 1)), -w.scales[::2]
    model = fused(g.case(g.MatMul(g.x(3, 256), w.values().astype(np.float32).T)), target="fuser").model
    (node,) = model.graph.node
    assert widths(model) == {bits}
    assert onnx.helper.get_node_attr_value(node, "zero_point") == b"none"


@pytest.mark.parametrize(("bits", "stored"), [(3, 4), (5, 6), (6, 6), (7, 8)])
def test_groups_of_16_take_an_even_width(g, bits, stored):
    w = weight(g, bits=bits, block=16)
    assert widths(fused(product(g, blocked(g, w.codes, w)), target="fuser").model) == {stored}


@every_width
def test_narrow_codes_in_a_stock_node(g, bits):
    w = weight(g, bits=bits)
    stock = fused(product(g, blocked(g, w.codes, w)), accuracy="exact", target="openvino").model
    assert widths(stock) == {4 if bits == 3 else 8}
    assert widths(fuser.fuse(stock, target="fuser").model) == {bits}


def test_one_wide_code_in_a_late_row_keeps_the_width(g):
    w = weight(g, n=100, bits=5)
    w.codes[-1, -1] = 200
    assert widths(fused(product(g, blocked(g, w.codes, w)), target="fuser").model) == {8}


@every_width
def test_a_tied_embedding_reads_its_head(g, bits):
    w = weight(g, bits=bits)
    table = blocked(g, w.codes, w)
    rows = g.Gather(table, g.input(np.array([0, 23, 7])))
    model = fused(g.case(g.MatMul(rows, g.Transpose(table, perm=[1, 0]))), 2, target="fuser").model
    assert (widths(model), len(model.graph.initializer)) == ({bits}, 1)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", [experts.masked, experts.batched])
def test_experts(monkeypatch, spelling):
    b = experts.Block(count=3, weights="int4")
    constant = b.g.constant

    def wider(data, dtype=None):
        """From -16 to 14, in place of 4-bit codes."""
        return constant(np.asarray(data).astype(int) * 2 if dtype == "int8" else data, dtype)

    monkeypatch.setattr(b.g, "constant", wider)
    model = b.model(spelling(b))
    ours = fuser.fuse(model, target="fuser").model
    assert (operators(ours)["Experts"], widths(ours)) == (1, {5})
    feeds = next(iter(feeds_of(model)))
    for each in (ours, fuser.unfuse(ours).model, fuser.fuse(ours, target="onnxruntime").model):
        assert_close(run(each, feeds), run(model, feeds))


def test_a_stored_model_of_layout_version_3_still_runs_and_unfuses():
    """An embedding of 6 bits, and products of 3, 5 and 6."""
    stored, model = np.load(DATA / "tiled_v3.npz"), onnx.load(DATA / "tiled_v3.onnx")
    assert widths(model) == set(SPLIT_BITS)
    for each in (model, fuser.unfuse(model).model):
        (actual,) = run(each, {"ids": stored["ids"]})
        assert error(actual, stored["y0"]) < tolerance("exact")
