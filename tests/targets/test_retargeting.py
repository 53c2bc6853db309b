"""`fuse` for every target: the output obeys the profile, and keeps the results."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import fuser
from fuser.probing.judging import relative_error
from fuser.probing.runtimes import OpenVino
from fuser.targets import SHIPPED, load_profile
from fuser.targets.versions import version_key
from tests.running import run_each
from tests.targets.builders import error, label, one_node, ops, tolerance, weights

OWN_PROFILE = str(Path(__file__).parent / "data" / "format1.toml")
PUBLISHED = Path(__file__).parents[2] / "onnx_models" / "exports" / "ort_qop_asym_gather.onnx"
WEIGHTS = [
    {"block_size": 64, "bias": True},
    {"zero_point": "packed", "bias": True, "partial_block": True},
    {"zero_point": "float", "block_size": 512},
    {"zero_point": "packed", "g_idx": True, "rank": 1},
    {"zero_point": "packed", "dtype": "float16"},
    {"bits": 2, "zero_point": "packed"},
    {"bits": 8, "zero_point": "packed"},
    {"bits": 8, "zero_point": "float"},
    {"op": "gather", "zero_point": "packed", "partial_block": True},
]


def assert_obeys(model, profile):
    for packed in weights(model):
        is_ours = packed.node.domain == "ai.fuser"
        rules = profile if is_ours == (profile.tile_columns is not None) else profile.fallback
        assert rules.rejects(packed.form) is None
        if packed.node.op_type == "MatMulNBits":
            assert packed.scales_rank in rules.scales_ranks
            assert packed.zero_points is None or packed.zero_point_rank in rules.zero_point_ranks


def runnable(model):
    """A form that the installed onnxruntime cannot be trusted with runs as its chain."""
    stock, installed = load_profile("onnxruntime"), version_key(onnxruntime.__version__)
    forms = [packed.form for packed in weights(model) if packed.node.domain != "ai.fuser"]
    if any(stock.rejects(form) or version_key(stock.version_needed(form)) > installed for form in forms):
        return fuser.unfuse(model).model
    return model


@pytest.mark.parametrize("target", [*SHIPPED, OWN_PROFILE], ids=[*SHIPPED, "own"])
@pytest.mark.parametrize("start", ["node", "chain"])
@pytest.mark.parametrize("fields", WEIGHTS, ids=label)
def test_the_output_obeys_the_profile_and_keeps_the_results(fields, start, target):
    built, profile = one_node(**fields), load_profile(target)
    model = built.model() if start == "node" else fuser.unfuse(built.model(), style="unpack").model
    result = fuser.fuse(model, target=target)
    (weight,) = result.report.weights
    if fields.get("op") == "gather" and profile.gather is None:
        assert (weight.status, weight.reason.code) == ("left", "target")
    else:
        assert weight.status != "left", weight.reason
        assert len(weights(result.model)) == 1
        assert_obeys(result.model, profile)
    assert error(runnable(result.model), built) < tolerance(fields.get("dtype", "float32"))


@pytest.mark.slow
@pytest.mark.parametrize("target", SHIPPED)
def test_weights_that_are_graph_inputs(target):
    built, profile = (
        one_node(zero_point="packed", variable=("b", "scales", "zero_points")),
        load_profile(target),
    )
    result = fuser.fuse(fuser.unfuse(built.model(), style="unpack").model, target=target)
    (weight,) = result.report.weights
    if (profile.fallback or profile).matmul.must_be_constant:
        assert (weight.status, weight.reason.code) == ("left", "target")
    else:
        assert weight.status == "fused"
    assert_obeys(result.model, profile)
    assert error(result.model, built) < 1e-5


def test_a_node_that_fits_is_kept_with_its_level():
    built = one_node(zero_point="packed", accuracy="int8", bias=True)
    result = fuser.fuse(built.model())
    assert [weight.status for weight in result.report.weights] == ["kept"]
    assert result.model.graph.node == built.model().graph.node


@pytest.mark.parametrize("accuracy", [None, "exact", "int16", "int8"])
def test_a_node_is_tiled(accuracy):
    built = one_node(n=40, zero_point="packed", bias=True, accuracy="int8")
    result = fuser.fuse(built.model(), target="fuser", accuracy=accuracy)
    assert ops(result.model) == ["TiledMatMulNBits"]
    assert weights(result.model)[0].form.accuracy == (accuracy or "int8")
    assert error(result.model, built) < {"exact": 1e-5, "int16": 2e-4}.get(accuracy, 2e-2)


@pytest.mark.parametrize("variable", [(), ("bias",)])
@pytest.mark.parametrize(("before", "after"), [("exact", "int8"), ("int8", "exact")])
def test_a_node_is_given_an_accuracy(before, after, variable):
    built = one_node(accuracy=before, bias=True, variable=variable)
    result = fuser.fuse(built.model(), accuracy=after)
    assert weights(result.model)[0].form.accuracy == after
    assert error(result.model, built) < (1e-5 if after == "exact" else 2e-2)


def test_an_accuracy_that_the_target_lacks_is_refused():
    with pytest.raises(fuser.FuserError, match="int16"):
        fuser.fuse(one_node().model(), accuracy="int16")


def test_an_accuracy_that_cannot_apply_is_reported():
    result = fuser.fuse(one_node(variable=("scales",)).model(), accuracy="int8")
    assert weights(result.model)[0].form.accuracy == "exact"
    assert result.report.weights[0].warnings


def test_a_bias_is_folded():
    built = one_node(bias=True)
    built.nodes[0].output[0] = "product"
    del built.nodes[0].input[3:]
    built.nodes.append(helper.make_node("Add", ["product", "bias0"], ["y0"]))
    folded = fuser.fuse(built.model()).model
    assert ops(folded) == ["MatMulNBits"]
    assert error(folded, built) < 1e-5
    assert ops(fuser.fuse(folded, target="migraphx").model) == ["MatMulNBits", "Add"]


@pytest.mark.parametrize("zero_point", ["none", "packed"])
def test_g_idx_becomes_one_gather(zero_point):
    built = one_node(g_idx=True, zero_point=zero_point)
    result = fuser.fuse(built.model())
    assert ops(result.model) == ["Gather", "MatMulNBits"]
    assert not weights(result.model)[0].form.g_idx
    assert error(result.model, built) < 1e-5
    # onnxruntime ignores packed zero points beside g_idx, so the user sees other results than before.
    said = any("onnxruntime" in warning for warning in result.report.weights[0].warnings)
    assert said == (zero_point == "packed")


@pytest.mark.parametrize("variable", ["scales", "zero_points"])
def test_level_4_is_lowered_where_onnxruntime_gets_it_wrong(variable):
    built = one_node(accuracy="int8", zero_point="packed", variable=(variable,))
    result = fuser.fuse(built.model())
    assert weights(result.model)[0].form.accuracy == "exact"
    assert result.report.weights[0].status == "rewritten"
    assert error(result.model, built, optimize=True) < 1e-5


def test_a_bias_leaves_a_node_whose_weights_are_inputs():
    built = one_node(bias=True, zero_point="packed", variable=("b", "scales", "zero_points"))
    result = fuser.fuse(built.model(), target="migraphx")
    assert_obeys(result.model, load_profile("migraphx"))
    assert error(result.model, built) < 1e-5


@pytest.mark.parametrize("fields", [{"bits": 2}, {"bits": 8}, {"zero_point": "float"}], ids=label)
def test_the_default_avoids_the_slow_paths(fields):
    profile = load_profile("onnxruntime")
    result = fuser.fuse(fuser.unfuse(one_node(**fields).model()).model)
    assert profile.cost(weights(result.model)[0].form) < 2


@pytest.mark.parametrize(("op", "version"), [("matmul", "1.22"), ("gather", "1.23")])
def test_the_report_gives_the_version_needed(op, version):
    result = fuser.fuse(fuser.unfuse(one_node(op=op, zero_point="packed").model()).model)
    assert result.report.runtime_version == f"onnxruntime {version}"


@pytest.mark.parametrize("style", ["qdq", "unpack"])
@pytest.mark.parametrize("target", ["onnxruntime", "fuser"])
@pytest.mark.parametrize("fields", WEIGHTS, ids=label)
def test_fuse_unfuse_fuse_gives_the_same_weights(fields, target, style):
    built = one_node(**fields)
    first = fuser.fuse(fuser.unfuse(built.model(), style="unpack").model, target=target).model
    second = fuser.fuse(fuser.unfuse(first, style=style).model, target=target).model
    (before,), (after,) = weights(first), weights(second)
    assert before.form == after.form
    for ours, theirs in zip(before.arrays(), after.arrays(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(run_each(first, built.feeds)[1][0], run_each(second, built.feeds)[1][0])


@pytest.fixture(scope="module")
def openvino():
    if find_spec("openvino") is None:
        pytest.skip("openvino is not installed")
    return OpenVino()


@pytest.mark.parametrize("fields", WEIGHTS, ids=label)
def test_the_openvino_target_runs_in_openvino(fields, openvino):
    built = one_node(**fields)
    model = fuser.fuse(built.model(), target="openvino").model
    assert len(weights(model)) == 1
    assert relative_error(built, openvino.run(model, built.feeds)) < tolerance(fields.get("dtype", "float32"))


@pytest.mark.slow
def test_a_published_model_survives_tiling_and_unfusing():
    feeds = [{"input_ids": np.arange(0, 256, 32)[None]}]
    wanted = run_each(onnx.load(PUBLISHED), feeds)[0][0]
    tiled = fuser.fuse(PUBLISHED, target="fuser").model
    assert {packed.node.domain for packed in weights(tiled)} == {"ai.fuser"}
    for model in (tiled, fuser.unfuse(tiled).model, fuser.unfuse(PUBLISHED, style="unpack").model):
        np.testing.assert_allclose(run_each(model, feeds)[0][0], wanted, atol=1e-5)
