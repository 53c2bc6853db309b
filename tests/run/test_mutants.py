"""`verify` must catch every fault of a fused layer that a much wider set of inputs shows."""

import onnx
import pytest
from onnx.helper import make_node

import fuser
from tests.run.layers import FAULTS, KV_HEADS, SIZE, WORDS, group_query, spelled_out
from tests.run.mutants import decoder_inputs, differs, mutants, outputs_on


def assert_caught(original, honest, candidates, words):
    """Gives the number of the candidates that differ."""
    feeds = list(decoder_inputs(honest, words, (KV_HEADS, SIZE)))
    expected, count = outputs_on(honest, feeds), 0
    assert fuser.verify(original, honest).passed
    for label, mutant in candidates:
        actual = outputs_on(mutant, feeds)
        if actual and differs(expected, actual):
            found, count = fuser.verify(original, mutant), count + 1
            assert not found.passed and not found.inconclusive, f"{label}: {found.summary}"
    return count


@pytest.mark.slow
def test_the_faults_that_a_fusion_could_have_are_caught():
    candidates = [(name, group_query(**fault)) for name, fault in FAULTS.items()]
    assert assert_caught(group_query(), group_query(), candidates, WORDS) == len(FAULTS)


@pytest.mark.slow
def test_mutants_of_a_fused_attention_are_caught():
    assert assert_caught(group_query(), group_query(), mutants(group_query()), WORDS) >= 25


def test_mutants_of_an_exported_model_are_caught(shared_models):
    model = onnx.load(shared_models / "layers" / "transformers_llama_op23.onnx")
    last = [node for node in model.graph.node if node.op_type == "Attention"][-1].name
    candidates = [(label, mutant) for label, mutant in mutants(model) if f" {last}:" in label]
    assert assert_caught(model, model, candidates, 64) >= 15


def test_an_export_that_ignores_its_mask_is_caught(shared_models):
    models = {path.name: onnx.load(path) for path in (shared_models / "layers").glob("*.onnx")}
    masked = {name: m for name, m in models.items() if any(v.name == "attention_mask" for v in m.graph.input)}
    assert len(masked) > 25
    for name, model in masked.items():
        for node in model.graph.node:
            node.input[:] = ["all_ones" if each == "attention_mask" else each for each in node.input]
        model.graph.node.insert(0, make_node("Pow", ["attention_mask", "nought"], ["all_ones"]))
        model.graph.initializer.append(onnx.helper.make_tensor("nought", onnx.TensorProto.INT64, [], [0]))
        found = fuser.verify(shared_models / "layers" / name, model)
        assert not found.inconclusive and "is off by" in found.summary, f"{name}: {found.summary}"


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["mask dropped", "scale changed", "cached heads swapped"])
def test_a_fused_attention_is_traced(fault):
    shapes = {"a": (1, 6)}  # the fused form takes several tokens after a past only in a batch of one
    assert fuser.verify(spelled_out(), group_query(), input_shapes=shapes).passed
    found = fuser.verify(spelled_out(), group_query(**FAULTS[fault]), input_shapes=shapes)
    assert found.first_divergence.node == "attention"
