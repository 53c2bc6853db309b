"""The decoder options on a folder, and the config of onnxruntime-genai. tests/examples runs genai itself."""

import json

import numpy as np
import onnx
import pytest

import fuser
from fuser.formats import LAST_LOGITS, SHARED_CACHE
from fuser.kernels.library import FILE_NAME
from tests.fusing.building import decoder, put
from tests.io.models import unpack_chain
from tests.models.exports import assert_settled, export, quantized


def genai_config(folder):
    return json.loads((folder / "genai_config.json").read_text())


def marks(path):
    return {entry.key for entry in onnx.load(path).metadata_props} & {SHARED_CACHE, LAST_LOGITS}


def builders(**session):
    decoder = {"filename": "model.onnx", "session_options": {"log_id": "genai", **session}}
    return {"model": {"type": "llama", "decoder": decoder}, "search": {"top_k": 7}}


@pytest.mark.slow
def test_decoder_options_pass_over_the_encoder(tmp_path):
    source = put(decoder(tmp_path / "in"), {"encoder.onnx": export("optimum_bert")})
    result = fuser.fuse(source, tmp_path / "out", target="fuser", genai=True, last_logits=True)
    assert marks(tmp_path / "out" / "model.onnx") == {SHARED_CACHE, LAST_LOGITS}
    assert not marks(tmp_path / "out" / "encoder.onnx")
    assert "encoder.onnx is fused without --shared-cache and --last-logits" in result.report.notes[0]
    assert genai_config(tmp_path / "out")["model"]["decoder"]["filename"] == "model.onnx"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "option", "cause"),
    [
        (unpack_chain(), "shared_cache", "no model of the folder takes a cache"),
        (unpack_chain(), "last_logits", "no model of the folder gives logits"),
    ],
    ids=["no cache", "no logits"],
)
def test_a_decoder_option_that_cannot_be_applied_is_an_error(tmp_path, other, option, cause):
    source = put(tmp_path / "in", {"a.onnx": unpack_chain(), "b.onnx": other})
    with pytest.raises(fuser.FuserError, match=cause):
        fuser.fuse(source, tmp_path / "out", **{option: True})
    assert not (tmp_path / "out").exists()


def test_the_config_comes_from_the_graph_and_the_configs(tmp_path):
    source = decoder(
        tmp_path / "in", "transformers_phi", num_attention_heads=4, hidden_size=64, bos_token_id=3
    )
    put(source, {"generation_config.json": {"eos_token_id": [5, 6], "pad_token_id": None, "top_k": 9}})
    (source / "onnx").mkdir()
    (source / "model.onnx").rename(source / "onnx" / "phi.onnx")
    fuser.fuse(source, tmp_path / "out", target="fuser", genai=True)
    assert genai_config(tmp_path / "out") == {
        "model": {
            "type": "decoder",
            "context_length": 128,
            "vocab_size": 64,
            "bos_token_id": 3,
            "eos_token_id": [5, 6],
            "pad_token_id": 63,
            "decoder": {
                "filename": "onnx/phi.onnx",
                "session_options": {"provider_options": [], "custom_ops_library": f"onnx/{FILE_NAME}"},
                "num_hidden_layers": 2,
                "num_key_value_heads": 4,
                "head_size": 16,
                "inputs": {
                    **{name: name for name in ("input_ids", "attention_mask", "position_ids")},
                    "past_key_names": "input.cache.layers.%d.keys",
                    "past_value_names": "input.cache.layers.%d.values",
                },
                "outputs": {
                    "logits": "logits",
                    "present_key_names": "output.cache.layers.%d.keys",
                    "present_value_names": "output.cache.layers.%d.values",
                },
            },
        },
        "search": {"max_length": 128, "top_k": 9, "past_present_share_buffer": True},
    }


@pytest.mark.slow
def test_an_existing_config_gains_the_library_and_loses_it_again(tmp_path):
    source = put(decoder(tmp_path / "in"), {"genai_config.json": builders()})
    fuser.fuse(source, tmp_path / "tiled", target="fuser")
    assert genai_config(tmp_path / "tiled") == builders(custom_ops_library=FILE_NAME)
    fuser.fuse(tmp_path / "tiled", tmp_path / "stock", genai=True)
    assert genai_config(tmp_path / "stock") == builders() | {
        "search": {"top_k": 7, "past_present_share_buffer": True}
    }


def test_each_part_with_options_of_its_own_gets_the_library(tmp_path):
    config = builders()
    config["model"]["encoder"] = {"filename": "encoder.onnx", "session_options": {}}
    files = {"model.onnx": unpack_chain(), "encoder.onnx": unpack_chain(), "genai_config.json": config}
    fuser.fuse(put(tmp_path / "in" / "cpu", files).parent, tmp_path / "out", target="fuser")
    model = genai_config(tmp_path / "out" / "cpu")["model"]
    assert [model[part]["session_options"]["custom_ops_library"] for part in ("encoder", "decoder")] == [
        FILE_NAME
    ] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config.json": {"eos_token_id": 1}}, "gives no max_position_embeddings"),
        ({"config.json": {"n_positions": 8}}, "gives no eos_token_id"),
        ({"model.onnx": export("optimum_whisper_merged")}, "an input such as 'encoder_hidden_states'"),
        ({"model.onnx": export("optimum_bert")}, "the model takes no cache"),
        ({"genai_config.json": builders(custom_ops_library="theirs.so")}, "genai loads only one"),
        ({"genai_config.json": {"model": {"decoder": {"filename": "gone.onnx"}}}}, "names no model"),
        ({"config.json": "[" * 100_000}, "not valid JSON"),
    ],
    ids=["length", "end", "whisper", "bert", "library", "gone", "deep"],
)
def test_what_genai_could_not_run_is_refused(tmp_path, files, cause):
    with pytest.raises(fuser.FuserError, match=cause):
        fuser.fuse(put(decoder(tmp_path / "in"), files), tmp_path / "out", target="fuser", genai=True)


@pytest.mark.slow
def test_a_refusal_of_the_cache_names_the_flag_that_was_given(tmp_path):
    with pytest.raises(fuser.FuserError, match="which --genai implies"):
        fuser.explain(decoder(tmp_path), genai=True, target="cuda")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "added"),
    [
        (None, {"bos_token": "a", "eos_token": "b"}),
        ({"model_max_length": 9}, {"bos_token": "a", "eos_token": "b"}),
        ({"eos_token": "c"}, {"bos_token": "a"}),
        ({"tokenizer_class": "GPT2Tokenizer"}, {}),
    ],
)
def test_the_tokenizer_gets_the_class_that_genai_needs(tmp_path, given, added):
    files = {"tokenizer.json": {"model": {"vocab": {"a": 1, "b": 2, "c": 3}}}}
    files |= {"tokenizer_config.json": given} if given else {}
    source = put(decoder(tmp_path / "in", bos_token_id=1, eos_token_id=2), files)
    fuser.fuse(source, tmp_path / "out", genai=True)
    written = json.loads((tmp_path / "out" / "tokenizer_config.json").read_text())
    assert written == {"tokenizer_class": "PreTrainedTokenizerFast", **added, **(given or {})}


def test_a_config_keeps_whatever_text_it_has(tmp_path):
    config = builders(log_id="\ud800")
    fuser.fuse(
        put(tmp_path / "in", {"model.onnx": unpack_chain(), "genai_config.json": config}), tmp_path / "out"
    )
    assert genai_config(tmp_path / "out") == config


@pytest.mark.slow
def test_a_cache_that_a_second_target_must_copy_is_noted():
    for first, is_noted in (("fuser", True), ("onnxruntime", False)):
        shared = fuser.fuse(export("optimum_llama"), target=first, shared_cache=True).model
        assert any("copies it on every run" in note for note in fuser.explain(shared).notes) == is_noted


def test_last_logits_for_genai_need_the_shared_cache(tmp_path):
    with pytest.raises(fuser.FuserError, match="pads a batch on the right"):
        fuser.explain(put(decoder(tmp_path), {"genai_config.json": builders()}), last_logits=True)


@pytest.mark.slow
def test_genai_refuses_logits_that_an_earlier_run_cut_at_the_padding(tmp_path):
    fuser.fuse(decoder(tmp_path / "in"), tmp_path / "blind", last_logits=True)
    with pytest.raises(fuser.FuserError, match="an earlier --last-logits"):
        fuser.explain(tmp_path / "blind", genai=True)
    fuser.fuse(tmp_path / "in", tmp_path / "shown", last_logits=True, genai=True)
    assert fuser.explain(tmp_path / "shown", target="fuser", last_logits=True).models


@pytest.mark.slow
@pytest.mark.parametrize("target", ["onnxruntime", "fuser"])
def test_last_logits_are_those_before_the_padding(target):
    original = quantized("optimum_llama")
    result = fuser.fuse(original, target=target, shared_cache=True, last_logits=True, check=True)
    mask = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 1, 1]])
    feed = {"input_ids": np.arange(12).reshape(3, 4), "attention_mask": mask, "position_ids": mask.cumsum(1)}
    feed |= {value.name: np.zeros((3, 2, 0, 16), np.float32) for value in original.graph.input[3:]}
    whole, last = (fuser.session(model).run(["logits"], feed)[0] for model in (original, result.model))
    np.testing.assert_allclose(last[:, 0], whole[[0, 1, 2], [3, 1, 3]], atol=1e-4)
    assert_settled(result, target=target, shared_cache=True, last_logits=True)


@pytest.mark.slow
def test_genai_needs_a_folder_with_a_tokenizer(tmp_path):
    (decoder(tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(fuser.FuserError, match=r"needs config\.json and tokenizer\.json"):
        fuser.explain(tmp_path, genai=True)
    with pytest.raises(fuser.FuserError, match="needs a folder"):
        fuser.explain(tmp_path / "model.onnx", genai=True)
