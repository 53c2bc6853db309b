"""What a Where hides or leaves out has no effect on a fused layer, even if it is Inf or NaN."""

import numpy as np
import pytest

import fuser
from tests.layers import norms, scores
from tests.layers.building import Expressions
from tests.layers.comparing import TOLERANCE, fused, targets
from tests.layers.test_sizes import together
from tests.running import run_each
from tests.weights.checking import nodes

pytestmark = pytest.mark.slow

SELECTING = [
    *("selected", "masked_fill", "small_fill", "zero_fill", "two_selections"),
    *("selected_then_added", "added_then_selected"),
]
BATCH, TOKENS, KEYS = 2, 3, 40


def attention(mask, afterwards):
    g = Expressions()
    q, k, v = (g.input(name, "batch", 2, "tokens" if name == "q" else "frames", 8) for name in "qkv")
    keep, s = g.input("keep", "batch", 1, "tokens", "frames", dtype="bool"), q @ k.permute(0, 1, 3, 2)
    g.output(together(scores.AFTERWARDS[afterwards](scores.MASKS[mask](s, keep, keep).Softmax(), keep) @ v))
    return g.model()


def poisoned(*more):
    """The last keys and the second are hidden, and the first query sees nothing."""
    random, keep = np.random.default_rng(0), np.ones((BATCH, 1, TOKENS, KEYS), bool)
    keep[..., 20:] = keep[..., 1] = keep[0, :, 0] = False
    for name, place in (("k", 1), ("k", -1), ("q", 0)):
        for poison in (np.inf, -np.inf, np.nan, *more):
            feed = {x: random.standard_normal((BATCH, 2, TOKENS if x == "q" else KEYS, 8)) for x in "qkv"}
            feed[name][0, :, place] = poison
            yield {x: array.astype(np.float32) for x, array in feed.items()} | {"keep": keep}


def assert_alike_where_finite(model, feeds):
    """Gives the layers reported on `fuser`."""
    wanted, reports = run_each(model, feeds), {}
    assert all(np.isfinite(want).any() for (want,) in wanted)
    for target in targets():
        result = fuser.fuse(model, target=target)
        reports[target] = result.report.layers
        for written in (result.model, fuser.fuse(result.model).model):
            for (got,), (want,) in zip(run_each(written, feeds), wanted, strict=True):
                finite = np.isfinite(want)
                limit = TOLERANCE[want.dtype.name] * np.abs(want[finite]).max()
                np.testing.assert_allclose(got[finite], want[finite], rtol=0, atol=limit, err_msg=target)
    return reports["fuser"]


@pytest.mark.parametrize("mask", SELECTING)
def test_a_hidden_score_may_be_anything(mask):
    assert fused(assert_alike_where_finite(attention(mask, "nothing"), list(poisoned(3e38))), "attention")


@pytest.mark.parametrize("mask", ["masked_fill", "infinite", "added"])
def test_a_guard_gives_zeros_wherever_the_softmax_is_nan(mask):
    assert fused(assert_alike_where_finite(attention(mask, "guard"), list(poisoned())), "attention")


def self_attention(before):
    g = Expressions()
    x = before(g.input("x", "batch", "tokens", norms.WIDTH))
    q, k, v = (g.linear(x, norms.WIDTH, 16).reshape(0, 0, 2, 8).permute(0, 2, 1, 3) for _ in "qkv")
    keep = g.input("keep", "batch", 1, 1, "tokens", dtype="bool")
    g.output(together(keep.where(q @ k.permute(0, 1, 3, 2), -np.inf).Softmax() @ v))
    return g.model()


@pytest.mark.parametrize("bounded", [False, True])
def test_a_selection_needs_no_fallback_where_a_norm_bounds_the_scores(bounded):
    model = self_attention(norms.NORMS["rms"] if bounded else lambda x: x)
    x = np.random.default_rng(0).standard_normal((1, 4, norms.WIDTH), np.float32)
    x[:, -1] *= 1e25
    assert_alike_where_finite(model, [{"x": x, "keep": np.arange(4).reshape(1, 1, 1, 4) < 3}])
    written = {node.op_type for node in nodes(fuser.fuse(model).model)}
    assert "MultiHeadAttention" in written and ("If" in written) != bounded


def test_a_where_that_turns_nan_into_zero_is_no_relu():
    g = Expressions()
    x = g.input("x", "batch", 8)
    g.output(x.test("Greater", 0).where(x, 0.0))
    (layer,) = assert_alike_where_finite(g.model(), [{"x": np.full((1, 8), np.nan, np.float32)}])
    assert (layer.status, layer.reason.code) == ("left", "other-function")
