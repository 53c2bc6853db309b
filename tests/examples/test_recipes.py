"""The recipes of docs/guide/run.md. `.ci/recipes` installs what they need."""

import json
import shutil
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest

import fuser
from tests.examples.conftest import EXAMPLES
from tests.models.exports import TARGETS, domains, quantized

PROMPTS = ("the quick brown fox jumps", "hello", "one two three")
IDS = np.array([[3, 17, 42, 8]])
FEED = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "token_type_ids": np.zeros_like(IDS)}


def fused_encoder(folder, target):
    """The fused file, and what the original gives."""
    (folder / "exported").mkdir()
    onnx.save(quantized("optimum_bert"), folder / "exported" / "model.onnx")
    assert fuser.fuse(folder / "exported", folder / "fused", target=target).report.count("fused")
    expected = onnxruntime.InferenceSession(folder / "exported" / "model.onnx").run(None, FEED)[0]
    return folder / "fused" / "model.onnx", expected


def torch_answer(checkpoint, prompt):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    inputs = tokenizer(prompt, return_tensors="pt")
    (tokens,) = model.generate(**inputs, max_new_tokens=48)
    return tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_plain_onnxruntime(tmp_path, example, target):
    model, expected = fused_encoder(tmp_path, target)
    assert ("ai.fuser" in domains(onnx.load(model))) == (target == "fuser")
    np.savez(tmp_path / "inputs.npz", **FEED)
    example("run_with_onnxruntime.py", model, tmp_path / "inputs.npz", tmp_path / "outputs.npz")
    np.testing.assert_allclose(np.load(tmp_path / "outputs.npz")["last_hidden_state"], expected, atol=1e-4)


def test_node(tmp_path):
    node = shutil.which("node")
    if (
        not node
        or subprocess.run([node, "-e", "require('onnxruntime-node')"], capture_output=True).returncode
    ):
        pytest.skip("onnxruntime-node is not on NODE_PATH")
    model, expected = fused_encoder(tmp_path, "onnxruntime")
    printed = subprocess.check_output([node, EXAMPLES / "run_with_node.cjs", model, *map(str, IDS[0])])
    np.testing.assert_allclose(json.loads(printed), expected[0, 0], atol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"target": "fuser"}, {"target": "fuser", "last_logits": True}], ids=str
)
def test_genai_answers_as_torch_does_alone_and_in_a_padded_batch(tmp_path, example, decoder, options):
    pytest.importorskip("onnxruntime_genai")
    checkpoint, exported = decoder
    fuser.fuse(exported, tmp_path, genai=True, **options)
    expected = [torch_answer(checkpoint, prompt) for prompt in PROMPTS]
    assert len(set(expected)) == len(PROMPTS)
    assert example("generate_with_genai.py", tmp_path, PROMPTS[2]) == expected[2:]
    assert example("generate_with_genai.py", tmp_path, *PROMPTS) == expected


def test_genai_runs_the_readmes_command_from_a_subfolder(tmp_path, example, decoder):
    pytest.importorskip("onnxruntime_genai")
    source = shutil.copytree(decoder[1], tmp_path / "snapshot")
    (source / "onnx").mkdir()
    (source / "model.onnx").rename(source / "onnx" / "model.onnx")
    options = {"target": "fuser", "quantize": "int4", "accuracy": "int8", "genai": True}
    assert fuser.fuse(source, tmp_path / "fused", **options).report.count("fused")
    moved = (tmp_path / "fused").rename(tmp_path / "moved")
    alone = [line for prompt in PROMPTS for line in example("generate_with_genai.py", moved, prompt)]
    assert any(alone)
    assert example("generate_with_genai.py", moved, *PROMPTS) == alone


@pytest.mark.parametrize("options", [{}, {"target": "fuser"}, {"target": "fuser", "genai": True}], ids=str)
def test_optimum_answers_as_torch_does(tmp_path, example, decoder, options):
    checkpoint, exported = decoder
    fuser.fuse(exported, tmp_path, **options)
    assert example("generate_with_optimum.py", tmp_path, PROMPTS[0]) == [torch_answer(checkpoint, PROMPTS[0])]


@pytest.mark.parametrize("target", TARGETS)
def test_sentence_transformers_scores_as_torch_does(tmp_path, example, embedder, target):
    model, exported = embedder
    fuser.fuse(exported, tmp_path, target=target)
    assert not (tmp_path / "model.safetensors").exists()  # or it could be exported anew, unfused
    embeddings = model.encode(list(PROMPTS))
    scores = [
        float(line.split()[0]) for line in example("embed_with_sentence_transformers.py", tmp_path, *PROMPTS)
    ]
    np.testing.assert_allclose(scores, model.similarity(embeddings[:1], embeddings[1:])[0], atol=2e-4)
