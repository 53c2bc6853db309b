"""Short convolutions: what is left of each spelling, its results, and the reasons to leave one."""

import re
from functools import partial
from importlib import resources

import numpy as np
import onnx
import onnxruntime
import pytest

import fuser
from fuser.targets.versions import is_newer
from tests.layers import convolutions as spelled
from tests.layers.comparing import assert_all_fused, feeds_of, fused_alike, targets
from tests.layers.convolutions import CHANNELS, Block, ints
from tests.models.test_stored import DATA
from tests.running import assert_close, run_each
from tests.weights.checking import operators

ALONE = {
    "narrow state": spelled.narrow_state,
    "dilated": partial(spelled.narrow_state, taps=3, dilation=2),
    "float16": partial(spelled.narrow_state, dtype=np.float16),
    "gated": spelled.gated,
    "open state": spelled.open_state,
    "stateless": spelled.stateless,
    "opset 11": partial(spelled.stateless, 11),
    "padded": spelled.padded,
    "state in rows": spelled.state_in_rows,
    "summed": spelled.summed,
    "rolled": spelled.rolled,
}


def needs(release):
    return pytest.mark.skipif(
        is_newer(release, onnxruntime.__version__), reason=f"needs onnxruntime {release}"
    )


def assert_one_node(model):
    found = operators(fuser.fuse(model, target=targets()[0]).model)
    assert found.keys() - {"Reshape", "Squeeze"} == {"ShortConvolution"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ALONE)
def test_a_convolution_becomes_one_node(name):
    model = ALONE[name]()
    assert_all_fused(fused_alike(model, thorough=True), convolution=1)
    assert_one_node(model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["narrow state", "gated", "stateless"])
def test_what_is_written_in_standard_operators_is_found_again(name):
    model = ALONE[name]()
    assert_one_node(fuser.fuse(model).model)
    assert_one_node(fuser.unfuse(fuser.fuse(model, target="fuser").model).model)


@pytest.mark.slow
@pytest.mark.parametrize("attributes", [{}, {"auto_pad": "SAME_LOWER"}])
def test_taps_may_look_ahead(attributes):
    assert_all_fused(fused_alike(spelled.centred(**attributes)), convolution=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "attributes",
    [
        pytest.param({"activation": "swish"}, marks=needs("1.25.1")),
        pytest.param({"channels_last": 1, "dilation": 2}, marks=needs("1.30")),
    ],
)
def test_onnxruntimes_operator_is_read(attributes):
    (layer,) = fused_alike(model := spelled.stock(**attributes), thorough=True)
    assert (layer.status, layer.proof) == ("rewritten", "sampled")
    assert_one_node(model)


@pytest.mark.slow
@needs("1.25.1")
@pytest.mark.parametrize("name", ["narrow state", "gated", "state in rows", "summed"])
def test_onnxruntimes_operator_is_written_for_a_release_that_has_it(name):
    feeds = list(feeds_of(model := ALONE[name]()))
    written = fuser.fuse(model, runtime_version="1.25.1").model
    assert operators(written)["CausalConvWithState"] == 1
    for found, wanted in zip(run_each(written, feeds), run_each(model, feeds), strict=True):
        assert_close(found, wanted)
    assert "CausalConvWithState" not in operators(fuser.fuse(model).model)


@pytest.mark.slow
@needs("1.25.1")
def test_onnxruntimes_operator_is_taken_apart_only_where_it_costs_more(tmp_path):
    shipped = (resources.files("fuser.targets") / "profiles" / "onnxruntime.toml").read_text()
    cheap = re.sub(r"(\[operators.Conv\].*?cost = )\S+", r"\g<1>0.01", shipped, flags=re.DOTALL)
    (profile := tmp_path / "cheap.toml").write_text(cheap)
    feeds = list(feeds_of(model := spelled.stock(activation="silu")))
    assert "CausalConvWithState" in operators(fuser.fuse(model).model)
    written = fuser.fuse(model, target=profile, runtime_version="1.30").model
    assert "CausalConvWithState" not in operators(written)
    for found, wanted in zip(run_each(written, feeds), run_each(model, feeds), strict=True):
        assert_close(found, wanted)


@pytest.mark.slow
def test_a_value_that_is_read_elsewhere_ends_the_layer():
    g = Block()
    y = g.conv(g.swapped("x"), pads=[3, 0])
    model = g.case(g.swapped(g.silu(y)), y).model
    assert_all_fused(fused_alike(model), convolution=1, activation=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "spell"),
    [
        ("other-function", lambda g, x: g.conv(x, strides=[2], pads=[3, 0])),
        ("other-function", lambda g, x: g.conv(x)),
        ("other-function", lambda g, x: g.conv(x, dilations=[400], pads=[1200, 0])),
        ("other-function", lambda g, x: g.cut(g.conv(x, pads=[3, 3]), 0, 1000)),
        ("other-function", lambda g, x: g.conv(g.Pad(x, ints(0, 0, 2, 0, 0, 0), mode="edge"), pads=[1, 0])),
        ("unsupported-type", lambda g, x: g.conv(g.DequantizeLinear(g.cast(x, "int8"), np.float32(1)))),
    ],
)
def test_what_is_no_short_convolution_is_left_with_a_reason(code, spell):
    g = Block()
    (layer,) = fuser.explain(g.case(spell(g, g.swapped("x"))).model, target="fuser").layers
    assert (layer.kind, layer.status, layer.reason.code) == ("convolution", "left", code)


@pytest.mark.slow
def test_a_token_that_is_assigned_elsewhere_is_left():
    layers = fuser.explain(spelled.rolled(place=2), target="fuser").layers
    assert [layer.status for layer in layers if layer.kind == "convolution"] == ["left"]


def test_a_weighted_sum_without_a_state_is_no_convolution():
    g = Block(tokens=4)
    model = g.case(g.ReduceSum(g.Mul("x", g.stored(4, CHANNELS)), ints(1))).model
    assert not fuser.explain(model, target="fuser").layers


def test_a_few_channels_are_kept():
    g = Block(width=2)
    model = g.case(g.Conv(g.swapped("x"), g.stored(2, 1, 3), group=2, pads=[2, 0])).model
    assert [layer.status for layer in fuser.explain(model, target="fuser").layers] == ["kept"]


def test_skip_leaves_it():
    result = fuser.fuse(spelled.narrow_state(), target="fuser", skip="convolution")
    assert operators(result.model)["Conv"] == 1


@pytest.mark.slow
def test_a_stored_model_runs_unfuses_and_fuses_again():
    stored, feeds = onnx.load(DATA / "convolution_v1.onnx"), list(feeds_of(original := spelled.open_state()))
    assert operators(stored).keys() == {"ShortConvolution"}
    for model in (stored, fuser.unfuse(stored).model, fuser.fuse(stored).model):
        for found, wanted in zip(run_each(model, feeds), run_each(original, feeds), strict=True):
            assert_close(found, wanted)


@pytest.mark.slow
def test_it_is_left_where_no_tokens_would_give_results():
    """`y[..., -0:]` is all of y. A gate would fail on that, but here nothing does."""
    g = Block(state=[CHANNELS, 4])
    y = g.cut(g.conv(g.Concat("state", g.swapped("x"), axis=2)), g.Neg(g.count("x", 1)))
    (layer,) = fuser.explain(g.case(g.swapped(y)).model, target="fuser").layers
    assert (layer.status, layer.reason.code) == ("left", "unknown-shape")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["genai_lfm2", "mobius_mamba2", "transformers_lfm2", "transformers_mamba2"])
def test_only_our_operator_reads_an_exported_state(shared_models, name):
    path = shared_models / "modern" / f"{name}.onnx"
    graph = fuser.fuse(path, target="fuser", skip="attention,rotary,norm,recurrence").model.graph
    states = {x.name for x in graph.input if "conv" in x.name}
    assert {node.op_type for node in graph.node if states & set(node.input)} == {"ShortConvolution"}
