"""A model's interface is found by data flow, so its inputs and outputs may have any names."""

import json
import re

import onnx
import onnx_ir as ir
import pytest

import fuser
from fuser import io
from fuser.registry import interface_of
from fuser.run.bench.benchmark import bench
from matchers.interface.inputs import InputKind
from matchers.interface.states import StateKind
from tests.fusing.building import decoder
from tests.models.exports import TARGETS, assert_same, export

WORDS = {
    "attention_mask": "seen",
    "position_ids": "places",
    "input_ids": "words",
    "logits": "next",
    "past_key_values": "before",
    "present": "after",
    "key": "a",
    "value": "b",
}


def other_name(name):
    return re.sub("|".join(WORDS), lambda word: WORDS[word[0]], name)


def renamed(proto):
    model = ir.from_proto(proto)
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.name = other_name(value.name)
    return ir.to_proto(model)


def nodes_of(model):
    return [(node.op_type, len(node.input), node.attribute) for node in model.graph.node]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["optimum_llama", "optimum_gpt2"])
def test_a_renamed_decoder_is_fused_and_checked_as_the_original_is(name, target):
    options = {"target": target, "shared_cache": True, "last_logits": True}
    model = renamed(export(name))
    result = fuser.fuse(model, check=True, **options)
    assert nodes_of(result.model) == nodes_of(fuser.fuse(export(name), **options).model)
    assert any("shared cache" in run for run in result.verification.runs)
    assert [each.name for each in result.verification.outputs if each.top1_agreement] == ["next"]


@pytest.mark.slow
def test_a_renamed_decoder_is_timed_by_steps_in_one_buffer():
    model = renamed(export("optimum_gpt2"))
    shared = fuser.fuse(model, target="fuser", shared_cache=True).model
    found = bench(model, shared, depth=8, prompt=4, rounds=1, turn_seconds=0)
    assert [each.kind for each in found.measurements] == ["decode", "prefill"]
    assert [timing.shared_cache for timing in found.measurements[0].timings] == [False, True]


@pytest.mark.slow
def test_a_renamed_decoder_gets_the_same_advice():
    model = export("optimum_llama")
    advice, same = (fuser.fuse(x, target="fuser").report.suggestions for x in (model, renamed(model)))
    assert {"--shared-cache", "--last-logits"} <= {each.options for each in advice}
    assert same == advice


@pytest.mark.slow
@pytest.mark.parametrize("name", ["optimum_llama", "optimum_gpt2"])
def test_genai_is_told_the_models_own_names(tmp_path, name):
    folder, model = decoder(tmp_path / "in"), renamed(export(name))
    path = next(folder.rglob("*.onnx"))
    onnx.save(model, path)
    fuser.fuse(folder, tmp_path / "out", genai=True, last_logits=True)
    config = json.loads((tmp_path / "out" / "genai_config.json").read_text())["model"]["decoder"]
    assert config["inputs"] == {
        "input_ids": "words",
        "attention_mask": "seen",
        "position_ids": "places",
        "past_key_names": "before.%d.a",
        "past_value_names": "before.%d.b",
    }
    assert list(config["outputs"].values()) == ["next", "after.%d.a", "after.%d.b"]
    assert_same(model, tmp_path / "out" / path.relative_to(folder))


@pytest.mark.slow
def test_the_result_has_the_interface_of_its_original():
    model = renamed(export("optimum_llama"))
    fused = fuser.fuse(model, target="fuser", shared_cache=True, last_logits=True, quantize="int4").model
    before, after = (interface_of(io.load(each).model) for each in (model, fused))
    assert [each.kind for each in after.inputs] == [each.kind for each in before.inputs]
    assert (after.presents, after.logits.name, after.mask.name) == (before.presents, "next", "seen")


def test_hidden_states_are_no_logits():
    found = interface_of(io.load(export("optimum_bert")).model)
    assert found.logits is None and not found.is_decoder and found.of_kind(InputKind.MASK)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("transformers_llama_static", "STATIC"),
        ("transformers_whisper", "GROWING CROSS"),
        ("transformers_lfm2", "GROWING TAIL"),
        ("transformers_mamba2", "TAIL RECURRENT"),
        ("mobius_mamba2", "TAIL RECURRENT"),
        ("genai_qwen3_5", "GROWING TAIL RECURRENT"),
    ],
)
def test_each_kind_of_state_is_found_without_names(shared_models, name, kinds):
    model = io.load(shared_models / "modern" / f"{name}.onnx").model
    named = interface_of(model)
    for number, value in enumerate([*model.graph.inputs, *model.graph.outputs]):
        value.name = f"v{number}"
    found = interface_of(model)
    assert {state.kind for state in found.states} == {StateKind[kind] for kind in kinds.split()}
    assert found.states == named.states and found.logits is named.logits
