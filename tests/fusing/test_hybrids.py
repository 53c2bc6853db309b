"""`--genai` on the real exports of hybrids and of mixtures of experts."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import fuser
from fuser.passes.decoding.padding import REFUSAL
from fuser.passes.decoding.states import NO_BEAMS
from fuser.run.engine import Engine, SessionSettings
from fuser.run.inputs.feeds import Feeder, in_buffers, pairs, shareable
from fuser.run.inputs.sizing import StepSizes
from fuser.run.measured import MeasuredModel
from fuser.targets.versions import is_newer
from tests.fusing.building import put
from tests.fusing.test_decoders import genai_config
from tests.models.exports import TARGETS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(is_newer("1.31", onnxruntime.__version__), reason="genai 0.18 needs onnxruntime 1.31"),
]

FOLDER = Path(__file__).parents[2] / "onnx_models" / "hybrids"
NAMES = sorted(path.name for path in FOLDER.iterdir() if path.is_dir())
END = 2
PROMPTS = [[5, 9, 7], list(range(10, 30)), [4, 11, 4, 12, 33, 41, 8]]


def logits(path, prompts, steps=3):
    """As genai feeds a model: padded on the right, and with one buffer as each past and its present."""
    measured = MeasuredModel(path, "", path)
    engine, feeder = Engine(path, SessionSettings(tiled=measured.tiled, threads=1)), Feeder(measured)
    presents, buffers = measured.interface.presents, shareable(measured)
    lengths = np.array([len(prompt) for prompt in prompts])
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    tokens, positions, last, found = np.zeros_like(mask), (mask.cumsum(1) - 1) * mask, lengths - 1, []
    tokens[mask > 0] = np.concatenate(prompts)
    made_up = in_buffers(feeder.feed(StepSizes(len(prompts), 1)), buffers, 32, 0.0)
    states, axes = (
        {x: np.zeros_like(made_up[x]) for x in presents},
        made_up.get("position_ids", mask).shape[:-2],
    )
    for step in range(steps):
        feed = {
            "input_ids": tokens,
            "attention_mask": mask,
            "position_ids": np.tile(positions, (*axes, 1, 1)),
        }
        outputs = engine.run(feed | states, shared=pairs(buffers))
        states, rows = {past: outputs[present] for past, present in presents.items()}, outputs["logits"]
        found.append(rows[np.arange(len(prompts)), last if rows.shape[1] > 1 else 0])
        tokens, positions = np.full((len(prompts), 1), 7 + step), (lengths + step)[:, None]
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
    return np.stack(found, 1)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["mobius_qwen3_5", "mobius_mamba2", "builder_qwen3_5", "builder_lfm2_moe"])
def test_a_prompt_gets_the_same_logits_in_a_padded_batch_as_alone(tmp_path, name, target):
    original = FOLDER / name / "model.onnx"
    fuser.fuse(original.parent, tmp_path, genai=True, last_logits=True, target=target)
    alone = np.concatenate([logits(original, [prompt]) for prompt in PROMPTS])
    np.testing.assert_allclose(logits(tmp_path / "model.onnx", PROMPTS), alone, atol=2e-4)
    assert "Scan" not in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    assert genai_config(tmp_path)["model"]["type"] == ("lfm2_moe" if "lfm2" in name else "decoder")


def test_the_last_experts_run_only_for_the_last_token():
    original = FOLDER / "mobius_qwen3_moe" / "model.onnx"
    model = fuser.fuse(original, target="fuser", last_logits=True, check=True).model
    kinds = [node.op_type for node in model.graph.node]
    after = kinds[len(kinds) - kinds[::-1].index("TiledAttention") :]
    assert "Slice" in after and "Slice" not in after[after.index("TopK") :] and "Experts" in after


def test_states_that_are_not_fused_make_a_padded_batch_an_error_and_a_repeated_prompt_none(tmp_path):
    original = FOLDER / "builder_qwen3_5" / "model.onnx"
    fuser.fuse(original.parent, tmp_path, genai=True, skip="recurrence")
    twice = logits(tmp_path / "model.onnx", PROMPTS[:1] * 2)
    np.testing.assert_allclose(twice[1:], logits(original, PROMPTS[:1]), atol=2e-4)
    with pytest.raises(fuser.FuserError, match=REFUSAL):
        logits(tmp_path / "model.onnx", PROMPTS)


def test_a_model_without_attention_gets_a_config_and_a_mask_and_is_checked(tmp_path):
    model = onnx.load(FOLDER / "mobius_mamba2" / "model.onnx")
    source = put(
        tmp_path / "in", {"model.onnx": model, "config.json": {"eos_token_id": 2}, "tokenizer.json": {}}
    )
    result = fuser.fuse(source, tmp_path / "out", genai=True, target="fuser", check=True)
    assert any("shared cache" in run for run in result.verifications["model.onnx"].runs)
    inputs = genai_config(tmp_path / "out")["model"]["decoder"]["inputs"]
    assert inputs["past_recurrent_names"] == "past_states.%d.ssm_state" and "past_key_names" not in inputs
    assert "attention_mask" in {x.name for x in onnx.load(tmp_path / "out/model.onnx").graph.input}


def tokens(folder, prompts, **search):
    genai = pytest.importorskip("onnxruntime_genai")
    model, longest = genai.Model(str(folder)), max(map(len, prompts))
    settings, pad = genai.GeneratorParams(model), genai_config(folder)["model"]["pad_token_id"]
    settings.set_search_options(max_length=longest + 8, batch_size=len(prompts), do_sample=False, **search)
    generator = genai.Generator(model, settings)
    generator.append_tokens(np.array([prompt + [pad] * (longest - len(prompt)) for prompt in prompts]))
    while not generator.is_done():
        generator.generate_next_token()
    rows = (generator.get_sequence(row)[longest:].tolist() for row in range(len(prompts)))
    return [[token for token in row if token not in (pad, END)] for row in rows]


def runnable(name, folder):
    """The original, with what genai needs and mobius leaves out of its config."""
    config = genai_config(shutil.copytree(FOLDER / name, folder))
    if name.startswith("mobius"):
        config["model"]["type"] = "decoder"
    if name == "mobius_mamba2":
        for end, stem, when in (("inputs", "past_states", "past"), ("outputs", "present", "present")):
            config["model"]["decoder"][end] |= {
                f"{when}_conv_names": f"{stem}.%d.conv_state",
                f"{when}_recurrent_names": f"{stem}.%d.ssm_state",
            }
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", NAMES)
def test_genai_generates_the_originals_tokens(tmp_path, name, target):
    pytest.importorskip("onnxruntime_genai")
    original, fused = runnable(name, tmp_path / "in"), tmp_path / "out"
    fuser.fuse(FOLDER / name, fused, genai=True, target=target)
    alone = [row for prompt in PROMPTS for row in tokens(original, [prompt])]
    assert len(set(map(tuple, alone))) == len(PROMPTS)
    assert tokens(fused, PROMPTS[1:2]) == alone[1:2]
    assert tokens(fused, PROMPTS) == alone
    if "moe" in name:
        assert tokens(fused, PROMPTS[2:], num_beams=3) == tokens(original, PROMPTS[2:], num_beams=3)
    else:
        with pytest.raises(RuntimeError, match=NO_BEAMS):
            tokens(fused, PROMPTS[2:], num_beams=3)
