import json

import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import fuser
from tests.models.exports import (
    FOLDER,
    MANIFEST,
    TARGETS,
    assert_same,
    assert_settled,
    domains,
    export,
    quantized,
    statuses,
)
from tests.weights.checking import operators, stored_bytes


def assert_all_fused(path, entry, target):
    result = fuser.fuse(path, target=target)
    attentions = statuses(result.report, "attention")
    assert attentions["fused"] + attentions["rewritten"] == entry["attentions"], result.report.layers
    assert not [layer for layer in result.report.layers if layer.status == "left"]
    if target == "fuser":
        found = operators(result.model)
        assert (found["TiledAttention"], found["Softmax"]) == (entry["attentions"], entry["routers"])
        assert not found.keys() & {"ReduceMean", "Erf", "LayerNormalization"}
    assert_same(path, result.model)
    return result


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", MANIFEST)
def test_every_layer_of_an_export_is_fused(name, target):
    result = assert_all_fused(FOLDER / name, MANIFEST[name], target)
    assert_settled(result, target=target)
    standard = fuser.unfuse(result.model).model
    assert domains(standard) == {""}
    onnx.checker.check_model(standard)
    assert_same(FOLDER / name, standard)


@pytest.mark.parametrize("target", TARGETS)
def test_the_full_set_of_exports(shared_models, target):
    for name, entry in json.loads((shared_models / "layers" / "manifest.json").read_text()).items():
        if name not in MANIFEST:
            assert_all_fused(shared_models / "layers" / name, entry, target)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["optimum_llama", "optimum_gpt2", "optimum_bert"])
def test_float16(name, target):
    model = convert_float_to_float16(export(name), max_finite_val=65504, disable_shape_infer=True)
    result = fuser.fuse(model, target=target)
    assert statuses(result.report, "attention").keys() <= (
        {"fused"} if target == "fuser" else {"fused", "kept"}
    )
    assert_same(model, result.model)


def test_a_llama_layer_is_five_nodes():
    model = quantized("optimum_llama")
    result = fuser.fuse(model, target="fuser")
    found = operators(result.model)
    assert (found["TiledLayerMatMul"], found["TiledAttention"]) == (2 * 4 + 1, 2)
    assert not found.keys() & {"Norm", "Activation", "Rotary", "TiledMatMulNBits"}
    assert_same(model, result.model)
    assert_settled(result, target="fuser")
    standard = fuser.unfuse(result.model)
    assert (standard.count, standard.layers) == (15, 2 + 5 + 2)
    assert_same(model, standard.model)


@pytest.mark.slow
def test_the_report_names_tensors_that_the_result_has():
    result = fuser.fuse(quantized("optimum_llama"), target="fuser")
    graph = result.model.graph
    names = {each.name for each in (*graph.node, *graph.initializer)}
    assert all({step.name for step in weight.result} <= names for weight in result.report.weights)


@pytest.mark.slow
def test_the_stock_target_has_one_product_for_those_that_share_an_input():
    model = quantized("optimum_llama")
    result = fuser.fuse(model)
    assert operators(result.model)["MatMulNBits"] == 2 * 4 + 1
    assert_same(model, result.model)
    assert_settled(result)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["optimum_bert", "transformers_phi", "transformers_gemma2", "optimum_llama"])
def test_a_result_moves_between_the_targets(name):
    model = quantized(name)
    for first, second in (TARGETS, TARGETS[::-1]):
        moved = fuser.fuse(fuser.fuse(model, target=first).model, target=second).model
        assert ("ai.fuser" in domains(moved)) == (second == "fuser")
        assert_same(model, moved)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda", "directml", "migraphx", "openvino"])
def test_targets_whose_layers_were_never_run_get_standard_operators(target):
    result = fuser.fuse(export("optimum_llama"), target=target)
    assert domains(result.model) == {""}
    assert statuses(result.report, "attention") == {"kept": 2}
    assert_same(export("optimum_llama"), result.model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["norm", "activation", "rotary", "attention"])
def test_skip_leaves_one_kind(kind):
    result = fuser.fuse(export("optimum_llama"), target="fuser", skip=kind)
    assert {layer.kind for layer in result.report.layers} == {"norm", "activation", "rotary", "attention"} - {
        kind
    }
    assert_same(export("optimum_llama"), result.model)


@pytest.mark.slow
def test_skip_layers_gives_the_weights_alone():
    model = quantized("optimum_llama")
    result = fuser.fuse(model, skip="layers")
    weights = result.report.count("fused")
    assert (weights, result.report.layers) == (15, ())
    assert operators(model) - operators(result.model) == dict.fromkeys(
        ["Cast", "Mul", "Reshape", "MatMul"], weights
    )


@pytest.mark.slow
def test_skip_attention_keeps_the_join_of_gate_and_up():
    model = quantized("optimum_llama")
    result = fuser.fuse(model, skip="attention")
    joined = [any("share its input" in move for move in weight.moves) for weight in result.report.weights]
    assert joined == [False, False, False, False, True, True, False] * 2 + [False]
    assert operators(result.model)["MatMulNBits"] == 13
    assert_same(model, result.model)


def test_an_unknown_pass_is_an_error():
    with pytest.raises(fuser.FuserError, match="attention"):
        fuser.fuse(export("optimum_bert"), skip="atention")


@pytest.mark.slow
@pytest.mark.parametrize("name", MANIFEST)
def test_folding_shapes_does_not_grow_a_file(name):
    model = onnx.load(FOLDER / name)
    result = fuser.fuse(model, target="cuda", skip="norm,activation,rotary,attention").model
    assert sum(operators(result).values()) <= sum(operators(model).values())
    assert result.ByteSize() <= model.ByteSize()
    assert stored_bytes(result) <= stored_bytes(model) + 256
