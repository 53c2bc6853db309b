"""Real weights take many slabs, and test weights one, unless slabs are made small."""

from pathlib import Path

import numpy as np
import pytest

import fuser
from matchers.lazy import evaluate
from tests.graphs import Graph
from tests.weights.checking import fused, left
from tests.weights.spellings import product, weight

EXPORTS = sorted((Path(__file__).parents[2] / "onnx_models" / "exports").glob("*.onnx"))


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(evaluate, "SLAB_ELEMENTS", 1)


@pytest.mark.slow
@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
def test_the_slab_size_changes_no_byte(path, request):
    expected = fuser.fuse(path, target="fuser").model.SerializeToString()
    request.getfixturevalue("small_slabs")
    assert fuser.fuse(path, target="fuser").model.SerializeToString() == expected


def spelled(g, codes, scales):
    return product(g, g.Mul(g.cast(codes, np.float32), scales), k=codes.shape[1])


def test_later_slabs_can_shrink_the_groups_and_widen_the_codes(small_slabs):
    g = Graph()
    w = weight(g, 100, 128, block=16)
    w.scales[:32] = w.scales[:32, :1]
    w.scales[32:64] = np.repeat(w.scales[32:64, :2], 4, axis=1)
    codes = w.codes.astype(np.int16)
    codes[:32] %= 3
    codes[96:] *= -8
    (report,) = fused(spelled(g, codes, w.spread(w.scales))).report.weights
    assert (report.block_size, report.proof) == (16, "bit-exact")


def test_a_later_slab_can_split_scattered_groups(small_slabs):
    g = Graph()
    w = weight(g, 70, 104, block=16)
    w.scales[:64, :4] = w.scales[:64, :1]
    (report,) = fused(spelled(g, w.codes, w.spread(w.scales)[:, g.rng.permutation(104)])).report.weights
    assert (report.block_size, report.proof) == (16, "bit-exact")


def test_a_stray_scale_in_the_last_slab(small_slabs):
    g = Graph()
    w = weight(g, 70)
    scales = w.spread(w.scales)
    scales[-1, 5] *= 2
    left(spelled(g, w.codes, scales), "irregular-scales")


@pytest.mark.parametrize("bits", [4, 8])
def test_zero_points_folded_into_the_codes_are_recovered(small_slabs, bits):
    g = Graph()
    w = weight(g, 70, bits=bits)
    centred = w.codes.astype(np.int16) - w.spread(w.zeros)
    (report,) = fused(spelled(g, centred, w.spread(w.scales))).report.weights
    assert (report.bits, report.zero_point, report.proof) == (bits, "integer", "bit-exact")
