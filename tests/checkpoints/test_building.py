"""Tiny checkpoints with random weights. These need the `checkpoints` extra."""

import json

import numpy as np
import pytest

import fuser
from fuser.cli import main
from fuser.errors import CheckError, FuserError
from tests.examples.conftest import example, save_tokenizer  # noqa: F401
from tests.fusing.building import put, visible

pytestmark = pytest.mark.slow
pytest.importorskip("mobius")

import safetensors.torch  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

from fuser.checkpoints import building, masks, reference  # noqa: E402

SIZES = {"vocab_size": 32, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 96, "initializer_range": 0.2, "pad_token_id": 0, "eos_token_id": 1}
T5 = {"vocab_size": 32, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4}
T5 |= {"decoder_start_token_id": 3, "initializer_factor": 2.0}


def checkpoint(folder, architecture, sizes=SIZES, **saving):
    """Stored in bfloat16. Gives the same model in float32."""
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    kind(kind.config_class(**sizes)).to(torch.bfloat16).save_pretrained(folder, **saving)
    return kind.from_pretrained(folder, dtype=torch.float32)


def build(folder):
    """In this process, which has paid for the imports already."""
    building.recognize(folder)
    return building.build(folder, [folder / "model.safetensors"], folder, False)


def test_the_command_turns_a_checkpoint_into_a_folder_that_chats(tmp_path, capsys, example):  # noqa: F811
    source, output, report = tmp_path / "checkpoint", tmp_path / "out", tmp_path / "report.json"
    model = checkpoint(source, "LlamaForCausalLM", max_shard_size="20KB")
    save_tokenizer(source, chats=True)
    config = json.loads((source / "config.json").read_text()) | {"auto_map": {"AutoConfig": "own.Config"}}
    put(source, {"config.json": config, "own.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    capsys.readouterr()
    assert main(["fuse", str(source), str(output), "--check", "--report", str(report)]) == 0
    assert all("% after" in line for line in capsys.readouterr().err.splitlines())  # only our progress
    assert "stage" not in report.read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint", "out", "report.json"]
    assert not any(name.endswith((".py", ".safetensors", ".index.json")) for name in visible(output))

    tokenizer = transformers.AutoTokenizer.from_pretrained(output, trust_remote_code=False)
    tokens = model.generate(torch.tensor([tokenizer.encode("abc")]), max_new_tokens=48)[0]
    expected = tokenizer.decode(tokens[len(tokenizer.encode("abc")) :], skip_special_tokens=True)
    assert expected and example("generate_with_genai.py", output, "abc") == [expected]


@pytest.mark.parametrize(
    ("architecture", "builder", "output"),
    [("BertModel", "mobius", "last_hidden_state"), ("RobertaForSequenceClassification", "torch", "logits")],
)
def test_an_encoder_is_right_on_a_padded_batch(tmp_path, architecture, builder, output):
    model = checkpoint(tmp_path, architecture)
    assert build(tmp_path)[0].startswith(f"{builder}'s graph agrees")
    tokens = np.array([[3, 4, 5], [6, 7, 0], [8, 0, 0]])
    feed = {"input_ids": tokens, "attention_mask": np.sign(tokens), "token_type_ids": 0 * tokens}
    (actual,) = fuser.session(fuser.fuse(tmp_path / "model.onnx").model).run([output], feed)
    np.testing.assert_allclose(actual, reference.run(model, feed)[output], atol=1e-4)


def test_the_recipe_for_embeddings_gives_transformers_similarity(tmp_path, example):  # noqa: F811
    model = checkpoint(source := tmp_path / "in", "BertModel")
    save_tokenizer(source, chats=False)
    build(source)
    fuser.fuse(source, tmp_path / "out", skip_padding=True)
    texts, tokenizer = ("a cat", "the dog ran"), transformers.AutoTokenizer.from_pretrained(source)
    means = [model(torch.tensor([tokenizer.encode(x)])).last_hidden_state.mean(1) for x in texts]
    (line,) = example("embed_with_onnxruntime.py", tmp_path / "out", *texts)
    assert float(line.split()[0]) == pytest.approx(torch.cosine_similarity(*means).item(), abs=2e-4)


def test_the_recipe_for_translation_gives_transformers_text(tmp_path, monkeypatch, example):  # noqa: F811
    monkeypatch.setattr(reference, "_MOST_WIDENED_BYTES", 0)  # as for a large checkpoint
    model = checkpoint(source := tmp_path / "in", "T5ForConditionalGeneration", T5)
    save_tokenizer(source, chats=False)
    build(source)
    fuser.fuse(source, tmp_path / "out", shared_cache=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = model.generate(torch.tensor([tokenizer.encode("a cat")]), max_new_tokens=48)[0]
    expected = tokenizer.decode(tokens[1:], skip_special_tokens=True)
    assert expected and example("translate_with_onnxruntime.py", tmp_path / "out", "a cat") == [expected]


def test_a_graph_that_ignores_the_padding_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "mask_decoder", lambda _: None)
    checkpoint(tmp_path, "T5ForConditionalGeneration", T5)
    with pytest.raises(CheckError, match="differs from transformers' model: its logits is off"):
        build(tmp_path)


def test_of_a_hybrid_that_takes_images_the_language_model_is_built(tmp_path):
    text = SIZES | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"num_key_value_heads": 2, "head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 64}
    checkpoint(tmp_path, "Qwen3_5ForConditionalGeneration", {"text_config": text, "vision_config": vision})
    agreement, caution = build(tmp_path)
    assert "agrees with transformers" in agreement and "only the language model" in caution


def test_a_head_that_is_left_out_is_named(tmp_path):
    checkpoint(tmp_path, "BertForMaskedLM")
    assert "does not use 5 weights, such as cls." in build(tmp_path)[1]


def test_a_missing_weight_is_refused(tmp_path):
    checkpoint(tmp_path, "LlamaForCausalLM")
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(FuserError, match=r"it lacks the weight model\.norm\.weight"):
        build(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "novel"}, "'novel' is unknown to transformers"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}, "own code, which is never run"),
        ({"model_type": "rwkv", "architectures": ["RwkvForCausalLM"]}, "mobius does not build"),
        ({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, "its weights cannot be read"),
    ],
)
def test_what_cannot_be_built_is_refused(tmp_path, config, message):
    with pytest.raises(FuserError, match=message):
        build(put(tmp_path, {"config.json": config, "model.safetensors": "cut short"}))
