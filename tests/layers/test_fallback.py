"""The If that leaves rare runs of a stock attention to standard operators."""

import pytest

import fuser
from fuser.layers.attention.signature import In
from tests.layers import test_sizes
from tests.layers.comparing import TOLERANCE, targets
from tests.layers.test_sizes import cached, heads, model_of, repeated, runs_of, scores
from tests.models.exports import assert_same, export
from tests.running import assert_close, session
from tests.weights.checking import nodes, operators

pytestmark = pytest.mark.slow


def selecting_decoder(g):
    x, keep = test_sizes.hidden(g), g.input("keep", 1, 1, "tokens", "total", dtype="bool")
    k, v = (repeated(cached(g, name, heads(x))) for name in ("past_key", "past_value"))
    y = (keep.where(scores(heads(x, 4), k), -1e9).Softmax() @ v).permute(0, 2, 1, 3)
    return y.reshape(x.size(0), x.size(1), 32)


LAYERS = [
    test_sizes.encoder,
    test_sizes.keys_of_an_encoder_handed_in,
    test_sizes.one_source_for_several_beams,
    test_sizes.decoder,
    test_sizes.decoder_that_forces_its_batch,
    selecting_decoder,
]


def assert_runs_alike(original, written):
    loaded = session(written, optimize=True)
    for feed, wanted in runs_of(original):
        assert_close(loaded.run(None, feed), wanted, TOLERANCE, message=str([x.shape for x in feed.values()]))


@pytest.mark.parametrize("function", LAYERS)
def test_a_release_whose_attention_fails_on_empty_tensors_gets_none(function):
    model = model_of(function)
    written = fuser.fuse(test_sizes.without_names(model), runtime_version="1.24").model
    assert operators(written)["MultiHeadAttention"] == 1
    assert "MultiHeadAttention" not in {node.op_type for node in written.graph.node}
    assert_runs_alike(model, written)


def test_a_later_release_needs_no_if():
    model = model_of(test_sizes.decoder_that_forces_its_batch)
    assert "If" not in operators(fuser.fuse(model, runtime_version="1.30").model)


@pytest.mark.parametrize(("installed", "count"), [("1.24.1", 1), ("1.30.0.dev20260801", 0)])
def test_without_a_named_release_the_installed_one_decides(monkeypatch, installed, count):
    monkeypatch.setattr("onnxruntime.__version__", installed)
    model = model_of(test_sizes.decoder_that_forces_its_batch)
    assert operators(fuser.fuse(model).model)["If"] == count


@pytest.mark.parametrize("release", [None, "1.24"])
@pytest.mark.parametrize("function", LAYERS)
def test_the_if_goes_when_a_result_is_fused_for_our_operators(function, release):
    model = model_of(function)
    stock = fuser.fuse(test_sizes.without_names(model), runtime_version=release).model
    written = fuser.fuse(stock, target=targets()[0]).model
    found = operators(written)
    assert (found["TiledAttention"], found["If"], found["Softmax"]) == (1, 0, 0)
    assert_runs_alike(model, written)


def test_the_cache_of_a_result_with_an_if_can_still_be_shared():
    stock = fuser.fuse(export("optimum_gpt2"), runtime_version="1.30").model
    assert operators(stock)["If"] == 2
    written = fuser.fuse(stock, target=targets()[0], shared_cache=True).model
    attentions = [node for node in nodes(written) if node.op_type == "TiledAttention"]
    assert [bool(node.input[In.TOTAL_LENGTH]) for node in attentions] == [True, True]
    assert_same(export("optimum_gpt2"), written)
