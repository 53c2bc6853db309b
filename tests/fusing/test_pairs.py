"""Encoder-decoder folders: how their models are paired, and that they generate as the originals do."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import fuser
from fuser.formats import CROSS_CACHE
from fuser.fusing.members import Member, pairs_of
from fuser.fusing.rewiring.folder import rewired
from fuser.io.folders.listing import Listing
from tests.kernels.weights import needs_native
from tests.running import assert_close

pytestmark = pytest.mark.slow

PAIRS = Path(__file__).parents[2] / "onnx_models" / "pairs"
MERGED, FIRST, STEP = (f"decoder_{x}.onnx" for x in ("model_merged", "model", "with_past_model"))
FOR_GENAI = SimpleNamespace(shared_cache=True, genai=True, implied=())
TOKENS = np.random.default_rng(0).integers(3, 64, (2, 20))
SOURCE = {
    "input_ids": TOKENS[:, ::-4],
    "attention_mask": np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
    "input_features": np.random.default_rng(0).standard_normal((2, 8, 3000), np.float32),
}


def folder_of(tmp_path, name, *without):
    return shutil.copytree(PAIRS / name, tmp_path / "in", ignore=shutil.ignore_patterns(*without))


def members(folder):
    return [Member.of(folder, name, outlined=True) for name in Listing.of(folder).models]


def edit(path, change):
    model = ir.load(path)
    change(model)
    model.graph.sort()
    ir.save(model, path)


def logits(found, pieces=(3, *[1] * 17), *, shared=False):
    """For TOKENS, which are fed in such pieces. With `shared`, each cache lies in one buffer."""
    pair, paths = pairs_of(found)[0], {each.name: each.path for each in found}
    encoder, first, step = (fuser.session(paths[name]) for name in (pair.encoder, pair.first, pair.step))
    outputs = encoder.run(None, {each.name: SOURCE[each.name].copy() for each in encoder.get_inputs()})
    outputs = dict(zip((each.name for each in encoder.get_outputs()), outputs, strict=True))
    feed = {name: outputs[x] for name, x in pair.encoded.items()}
    feed |= {name: SOURCE[x] for name, x in pair.masks.items()}
    types = {x.name: np.float16 if "float16" in x.type else np.float32 for x in step.get_inputs()}
    feed = {name: np.zeros((2, 2, 0, 8), dtype) for name, dtype in types.items()} | feed
    own = [each.name for member in found if member.name == pair.step for each in member.outline.caches]
    past, results, buffers = 0, [], {}
    for count in pieces:
        session = step if past else first
        feed |= dict.fromkeys(["input_ids", "decoder_input_ids"], TOKENS[:, past : past + count].copy())
        feed["position_ids"] = np.tile(np.arange(past, past + count), (2, 1))
        feed["use_cache_branch"] = np.array([past > 0])
        binding, names = session.io_binding(), [each.name for each in session.get_outputs()]
        for name in (each.name for each in session.get_inputs()):
            binding.bind_cpu_input(name, feed[name])
        for name in names:
            binding.bind_output(name)
        for name, buffer in buffers.items():
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(pair.started[name], buffer)
        if buffers and session.get_overridable_initializers():
            length = onnxruntime.OrtValue.ortvalue_from_numpy(np.array([past], np.int32))
            binding.bind_ortvalue_input("past_sequence_length", length)
        session.run_with_iobinding(binding)
        outputs = dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))
        feed |= {name: outputs[x] for name, x in pair.started.items() if name in own or not past}
        if shared and not past:
            room = [(0, 0), (0, 0), (0, 32 - count), (0, 0)]
            padded = {name: np.pad(feed[name], room, constant_values=99) for name in own}
            buffers = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in padded.items()}
        results.append(outputs["logits"])
        past += count
    return np.concatenate(results, axis=1)


def test_each_decoder_is_paired_with_the_encoder_of_its_variant(tmp_path):
    folder = folder_of(tmp_path, "optimum_t5")
    for name in ("encoder_model", "decoder_model_merged"):
        shutil.copy(folder / f"{name}.onnx", folder / f"{name}_int8.onnx")
    pairs = pairs_of(members(folder))
    assert [(pair.encoder, pair.first, pair.step) for pair in pairs] == [
        ("encoder_model.onnx", MERGED, MERGED),
        ("encoder_model.onnx", FIRST, STEP),
        ("encoder_model_int8.onnx", *["decoder_model_merged_int8.onnx"] * 2),
    ]
    assert pairs[1].encoded == {"encoder_hidden_states": "last_hidden_state"}
    assert pairs[1].masks == {"encoder_attention_mask": "attention_mask"}
    assert len(pairs[1].started) == 8
    assert all(name == x.replace("present", "past_key_values") for name, x in pairs[1].started.items())


def test_a_model_of_another_width_is_no_encoder(tmp_path):
    folder = folder_of(tmp_path, "optimum_whisper", "encoder*")
    shutil.copy(PAIRS.parent / "layers" / "optimum_bert.onnx", folder / "encoder_model.onnx")
    assert not pairs_of(members(folder))


@pytest.mark.parametrize(("name", "without"), [("optimum_whisper", FIRST), ("optimum_t5", MERGED)])
def test_one_decoder_serves_prompts_with_and_without_a_past(tmp_path, name, without):
    originals = members(folder_of(tmp_path, name, without))
    with rewired(originals, FOR_GENAI) as (found, _):
        decoder, _ = found
        model = onnx.load(decoder.path)
        assert "If" not in {node.op_type for node in model.graph.node}
        assert decoder.inputs.isdisjoint({"use_cache_branch", "encoder_hidden_states"})
        assert not any("encoder" in output.name for output in model.graph.output)
        assert_close(logits(found, (5, 1, 9, 5)), logits(originals))


def without_causal_mask(model):
    for node in model.graph:
        if node.op_type == "Greater":  # of the keys' places, and the queries'
            node.replace_input_with(1, ir.val("far", const_value=ir.tensor(np.array([[99]]), name="far")))
            model.graph.register_initializer(node.inputs[1])
    model.graph.inputs[1].shape = ir.Shape(["batch_size", 1])


def test_a_decoder_that_was_traced_for_one_token_gets_its_causal_mask(tmp_path):
    edit(folder_of(tmp_path, "optimum_t5", MERGED) / STEP, without_causal_mask)
    originals = members(tmp_path / "in")
    with rewired(originals, FOR_GENAI) as (found, _):
        assert_close(logits(found, (5, 1, 9, 5)), logits(originals))


def test_decoders_that_disagree_are_not_joined(tmp_path):
    def other_activation(model):
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Tanh"

    edit(folder_of(tmp_path, "optimum_t5", MERGED) / STEP, other_activation)
    cause = r"in.decoder_with_past_model.onnx: .* other logits for 7 tokens"
    with pytest.raises(fuser.FuserError, match=cause), rewired(members(tmp_path / "in"), FOR_GENAI):
        pass


@pytest.mark.parametrize("name", ["mobius_t5", "mobius_whisper"])
def test_the_projections_move_into_the_encoder(tmp_path, name):
    originals = members(PAIRS / name)
    with rewired(originals, FOR_GENAI) as (found, _):
        cross = {f"past_{kind}_cross_{layer}" for kind in ("key", "value") for layer in (0, 1)}
        assert {x for x in found[0].inputs if "cross" in x or "encoder" in x} == cross
        before, after = ([products(each.path) for each in side] for side in (originals, found))
        assert after == [before[0] - 4, before[1] + 4]
        assert all(CROSS_CACHE in ir.load(each.path).metadata_props for each in found)
        assert_close(logits(found), logits(originals))


def without_a_past(model):
    for past in [value for value in model.graph.inputs if value.name.startswith("past")]:
        model.graph.inputs.remove(past)
        past.const_value = ir.tensor(np.zeros((1, 2, 0, 8), np.float32), name=past.name)
        model.graph.register_initializer(past)


def test_they_stay_beside_a_decoder_of_the_prompt_as_optimum_loads_the_two(tmp_path):
    """It exports GPT-2 with cross-attention so: the decoder of the steps reads the encoder's output too."""
    folder = folder_of(tmp_path, "mobius_t5")
    edit(shutil.copy(folder / "decoder/model.onnx", folder / "decoder/prompt.onnx"), without_a_past)
    originals = members(folder)
    with rewired(originals, SimpleNamespace(shared_cache=True, genai=False, implied=())) as (found, _):
        assert found == originals


def products(path):
    return sum(node.op_type == "MatMul" and node.inputs[1].is_initializer() for node in ir.load(path).graph)


def test_a_merged_decoder_reads_the_cross_caches_where_they_lie(target):
    model = ir.from_proto(fuser.fuse(PAIRS / "optimum_whisper" / MERGED, target=target).model)
    cross = [value for value in model.graph.inputs if ".encoder." in value.name]
    readers = {node.op_type for value in cross for node in value.consumers()}
    # The stock target spells the attention out as well, in a branch for unusual sizes.
    attention = {"TiledAttention"} if target == "fuser" else {"MultiHeadAttention", "Transpose", "MatMul"}
    assert readers - {"Shape"} == attention


@pytest.mark.parametrize(
    ("name", "without", "target"),
    [("optimum_t5", STEP, "fuser"), ("optimum_t5", MERGED, "onnxruntime"), ("mobius_t5", STEP, "fuser")],
    indirect=["target"],
)
def test_a_shared_cache_gives_the_same_logits_bound_or_growing(tmp_path, name, without, target):
    source = folder_of(tmp_path, name, without, *[FIRST] * (without == STEP))
    report = fuser.fuse(source, tmp_path / "out", target=target, shared_cache=True).report
    assert [each.source for each in report.models] == [str(source / x) for x in Listing.of(source).models]
    expected, fused = logits(members(source)), members(tmp_path / "out")
    assert_close(logits(fused), expected)
    assert_close(logits(fused, shared=True), expected)


@needs_native
@pytest.mark.parametrize("name", ["optimum_t5", "mobius_t5"])
def test_only_the_decoders_own_cache_gets_the_new_type_whichever_model_starts_it(tmp_path, name):
    source = folder_of(tmp_path, name, MERGED)
    fuser.fuse(source, tmp_path / "out", target="fuser", shared_cache=True, cache_type="float16")
    fused = members(tmp_path / "out")
    for end in (x for each in fused for x in each.outline.outputs if x.name.startswith("present")):
        is_cross = "cross" in end.name or "encoder" in end.name
        assert end.dtype == (ir.DataType.FLOAT if is_cross else ir.DataType.FLOAT16)
    np.testing.assert_allclose(logits(fused, shared=True), logits(members(source)), atol=0.01)


def test_freezing_the_initializers_keeps_the_optional_length(tmp_path):
    fuser.fuse(PAIRS / "mobius_t5", tmp_path, shared_cache=True)
    model = fuser.fuse(tmp_path / "decoder/model.onnx", freeze_initializers=True).model
    assert "past_sequence_length" in {each.name for each in model.graph.input}


def return_cross_caches(model):
    graph = model.graph
    branch = graph[0].attributes["then_branch"].as_graph() if graph[0].op_type == "If" else None
    for past in [value for value in graph.inputs if ".encoder." in value.name]:
        copy = ir.val(past.name.replace("past_key_values", "present"), past.dtype, past.shape)
        (branch or graph).append(ir.node("Identity", [past], outputs=[copy]))
        if branch is None:
            graph.outputs.append(copy)
        else:
            branch.outputs[[value.name for value in graph.outputs].index(copy.name)] = copy
            copy.name += ".copy"


@pytest.mark.parametrize(("name", "without"), [(MERGED, STEP), (STEP, MERGED)])
def test_no_step_returns_a_copy_of_the_cross_caches(tmp_path, name, without):
    edit(folder_of(tmp_path, "optimum_t5", without) / name, return_cross_caches)
    originals = members(tmp_path / "in")
    assert any(each.outline.copies_cross for each in originals)
    with rewired(originals, SimpleNamespace(shared_cache=True, genai=False, implied=())) as (found, _):
        assert not any(each.outline.copies_cross for each in found)
        assert_close(logits(found), logits(originals))


def test_all_that_comes_from_the_encoder_alone_moves_whatever_its_names():
    """Its keys are normalized, reshaped by the batch of the tokens, and never laid out by heads."""
    with rewired(members(PAIRS / "torch_plain"), FOR_GENAI) as ((encoder, decoder), _):
        assert decoder.inputs == {"tok", "k", "v", "past_key_cross_0", "past_value_cross_0"}
        assert [each.sizes for each in encoder.outline.outputs[1:]] == [(None, 2, None, 8)] * 2
        assert "Tanh" not in {node.op_type for node in ir.load(decoder.path).graph}
