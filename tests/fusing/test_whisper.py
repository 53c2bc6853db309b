"""`--genai` on a Whisper folder. Its output is run from its config alone, as genai runs it."""

import json
import shutil
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
import pytest

import fuser
from fuser.passes.decoding.speech import NO_BEAMS, NO_PIECES
from tests.fusing.building import put, visible
from tests.fusing.test_decoders import genai_config
from tests.fusing.test_pairs import PAIRS, SOURCE, TOKENS, logits, members
from tests.models.exports import TARGETS

pytestmark = pytest.mark.slow

TOKENIZER = {
    "tokenizer.json": {
        "added_tokens": [
            {"id": n, "content": x, "special": True} for n, x in ((2, "end"), (63, "notimestamps"))
        ]
    },
    "tokenizer_config.json": {"eos_token": "end"},
}
EXPORTS = ("optimum_whisper", "mobius_whisper")
CHECKED = "mobius_whisper", "onnxruntime"
"""The one that loses an input. `--check` takes seconds."""


def whisper(tmp_path, name="optimum_whisper", files=()):
    return put(shutil.copytree(PAIRS / name, tmp_path / "in"), TOKENIZER | dict(files))


def names(part, side, *keys):
    return [part[side][f"{key}_names"] % layer for layer in range(2) for key in keys]


def transcribe(folder, *, shared, beams=1, sounds=(0, 1), ends=range(3, 21)):
    """The logits for TOKENS, of which each run takes those up to the next of `ends`."""
    model = genai_config(folder)["model"]
    encoder, decoder = model["encoder"], model["decoder"]
    given = names(encoder, "outputs", "cross_present_key", "cross_present_value")
    features = {encoder["inputs"]["audio_features"]: SOURCE["input_features"][list(sounds)]}
    hidden, *cross = fuser.session(folder / encoder["filename"]).run(
        [encoder["outputs"]["encoder_hidden_states"], *given], features
    )
    assert hidden.shape == (2, 1500, encoder["hidden_size"])
    feed = dict(zip(names(decoder, "inputs", "cross_past_key", "cross_past_value"), cross, strict=True))
    feed["cache_indirection"] = np.full((2 // beams, beams, 32), -7, np.int32)
    pasts = names(decoder, "inputs", "past_key", "past_value")
    presents = names(decoder, "outputs", "present_key", "present_value")
    session, found = fuser.session(folder / decoder["filename"]), []
    dtype = np.float16 if "tensor(float16)" in {x.type for x in session.get_inputs()} else np.float32

    def buffers(length):
        shape = 2, decoder["num_key_value_heads"], length, decoder["head_size"]
        return [onnxruntime.OrtValue.ortvalue_from_numpy(np.full(shape, 99, dtype)) for _ in pasts]

    old = buffers(32 * shared)
    for past, total in pairwise([0, *ends]):
        feed[decoder["inputs"]["input_ids"]] = TOKENS[:, past:total].copy()
        feed["past_sequence_length"] = np.array([past], np.int32)
        binding, new = session.io_binding(), old if shared else buffers(total)
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(decoder["outputs"]["logits"])
        for index, name in enumerate(pasts):
            binding.bind_ortvalue_input(name, old[index])
            binding.bind_ortvalue_output(presents[index], new[index])
        session.run_with_iobinding(binding)
        found.append(binding.get_outputs()[0].numpy())
        old = new
    return np.concatenate(found, axis=1)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", EXPORTS)
def test_the_pair_gives_the_originals_logits_and_refuses_what_genai_would_get_wrong(tmp_path, name, target):
    source, output = whisper(tmp_path, name), tmp_path / "out"
    fuser.fuse(source, output, genai=True, target=target, check=(name, target) == CHECKED)
    expected = logits(members(source))
    for shared in (False, True):
        np.testing.assert_allclose(transcribe(output, shared=shared), expected, atol=1e-3)
    with pytest.raises(Exception, match=NO_BEAMS):
        transcribe(output, shared=True, beams=2)
    with pytest.raises(Exception, match=NO_PIECES):
        transcribe(output, shared=True, ends=(3, 5))
    config = genai_config(output)
    assert config["search"] == {"max_length": 64, "past_present_share_buffer": False}
    assert [config["model"][key] for key in ("type", "eos_token_id", "pad_token_id")] == ["whisper", 2, 2]
    steps = json.loads((output / "audio_processor_config.json").read_text())["feature_extraction"]["sequence"]
    assert steps[2]["operation"]["attrs"] == {"chunk_size": 30, "hop_length": 160, "n_fft": 400, "n_mel": 8}


def test_the_output_can_be_fused_again_and_keeps_the_users_settings(tmp_path):
    source, once, twice = whisper(tmp_path), tmp_path / "once", tmp_path / "twice"
    fuser.fuse(source, once, genai=True, last_logits=True)
    config = genai_config(once)
    config["search"]["num_beams"], config["model"]["decoder"]["session_options"]["log_id"] = 4, "mine"
    put(once, {"genai_config.json": config})
    fuser.fuse(once, twice, genai=True, target="fuser", cache_type="float16", check=True)
    config = genai_config(twice)
    assert config["search"]["num_beams"] == 4
    assert config["model"]["decoder"]["session_options"].keys() >= {"log_id", "custom_ops_library"}
    np.testing.assert_allclose(transcribe(twice, shared=True), logits(members(source))[:, 2:], atol=0.05)
    with pytest.raises(Exception, match=NO_BEAMS):
        transcribe(twice, shared=True, beams=2)
    timed = fuser.bench(twice / config["model"]["decoder"]["filename"], depth=4, rounds=1)
    assert [each.kind for each in timed.measurements] == ["decode"]


@pytest.mark.parametrize("name", EXPORTS)
def test_a_folder_that_was_fused_with_a_shared_cache_can_still_go_to_genai(tmp_path, name):
    source = whisper(tmp_path, name)
    fuser.fuse(source, tmp_path / "shared", shared_cache=True, target="fuser")
    fuser.fuse(tmp_path / "shared", tmp_path / "out", genai=True, target="fuser")
    np.testing.assert_allclose(transcribe(tmp_path / "out", shared=True), logits(members(source)), atol=1e-3)
    assert "past_sequence_length" in {
        each.name
        for each in fuser.session(
            tmp_path / "out" / genai_config(tmp_path / "out")["model"]["decoder"]["filename"]
        ).get_inputs()
    }


def test_a_config_without_an_encoder_is_replaced(tmp_path):
    """As mobius writes it, which genai cannot load."""
    decoder = {"filename": "decoder/model.onnx", "inputs": {"decoder_input_ids": "decoder_input_ids"}}
    old = {
        "model": {"type": "whisper", "context_length": 4096, "decoder": decoder},
        "search": {"do_sample": True},
    }
    fuser.fuse(whisper(tmp_path, "mobius_whisper", {"genai_config.json": old}), tmp_path / "out", genai=True)
    config = genai_config(tmp_path / "out")
    assert (config["model"]["context_length"], config["search"].get("do_sample")) == (64, None)
    assert "decoder_input_ids" not in config["model"]["decoder"]["inputs"]


def test_shared_cache_alone_does_not_turn_sharing_on_in_a_whisper_config(tmp_path):
    old = {"model": {"type": "whisper", "decoder": {"filename": "decoder/model.onnx"}}}
    source = whisper(tmp_path, "mobius_whisper", {"genai_config.json": old})
    fuser.fuse(source, tmp_path / "out", shared_cache=True)
    assert genai_config(tmp_path / "out")["search"] == {"past_present_share_buffer": False}


def with_fewer_frames(folder):
    model = onnx.load(folder / "encoder/model.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 2999
    put(folder, {"encoder/model.onnx": model})


def with_a_further_input(folder):
    model = onnx.load(folder / "decoder/model.onnx")
    model.graph.input.append(onnx.helper.make_tensor_value_info("voice", onnx.TensorProto.FLOAT, [4]))
    put(folder, {"decoder/model.onnx": model})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("optimum_t5", None, "no encoder-decoder but Whisper; use --shared-cache"),
        ("mobius_t5", None, "no encoder-decoder but Whisper; use --shared-cache"),
        ("optimum_whisper", lambda x: (x / "tokenizer.json").unlink(), "needs tokenizer.json"),
        ("optimum_whisper", lambda x: (x / "encoder_model.onnx").unlink(), "an input such as"),
        (
            "optimum_whisper",
            lambda x: put(x, {"preprocessor_config.json": {"feature_size": 128}}),
            "feature_size must be 8 for this encoder in genai, and is 128",
        ),
        ("mobius_whisper", with_fewer_frames, "3,000 frames, and this one takes 2,999"),
        ("mobius_whisper", with_a_further_input, "an input such as 'voice'"),
    ],
)
def test_what_genai_cannot_run_is_refused(tmp_path, name, change, message):
    source = whisper(tmp_path, name)
    if change:
        change(source)
    with pytest.raises(fuser.FuserError, match=message):
        fuser.fuse(source, tmp_path / "out", genai=True)
    assert not visible(tmp_path / "out")
