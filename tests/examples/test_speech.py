"""Whisper in onnxruntime-genai, on the real whisper-tiny. `.ci/recipes` installs what it needs."""

import shutil
import subprocess

import pytest

import fuser

CHECKPOINT = "openai/whisper-tiny"
SENTENCES = (
    "Please call me tomorrow morning, because I would like to talk about the weather.",
    "Thank you very much for your help. I will see you next week.",
    "The quick brown fox jumps over the lazy dog. It was a bright cold day in April.",
)
"""whisper-tiny mishears the last, so there many tokens are close calls."""


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """The export's folder, and the sound files."""
    pytest.importorskip("onnxruntime_genai")
    export = pytest.importorskip("optimum.exporters.onnx").main_export
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    folder = tmp_path_factory.mktemp("speech")
    sounds = [str(folder / f"{number}.wav") for number in range(len(SENTENCES))]
    for sound, sentence in zip(sounds, SENTENCES, strict=True):
        subprocess.run(["espeak-ng", "-s", "140", "-w", sound, sentence], check=True)
    export(CHECKPOINT, folder / "exported", do_validation=False, no_post_process=True)
    return folder / "exported", sounds


def torch_texts(folder, sounds):
    """From the features that genai's processor makes, as it also resamples the sound."""
    import onnxruntime_genai as og
    import torch
    import transformers

    processor = og.Model(str(folder)).create_multimodal_processor()
    features = processor(["a"] * len(sounds), audios=og.Audios.open(*sounds))["audio_features"].as_numpy()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(CHECKPOINT)
    tokens = model.generate(torch.tensor(features), language="en", task="transcribe")
    texts = transformers.AutoTokenizer.from_pretrained(CHECKPOINT).batch_decode(
        tokens, skip_special_tokens=True
    )
    return [text.strip() for text in texts]


def test_genai_transcribes_as_torch_does_and_also_with_beams(tmp_path, example, speech):
    """In a close call, genai's search of beams differs from transformers' on the float model too."""
    exported, sounds = speech
    fuser.fuse(exported, tmp_path, genai=True, target="fuser")
    assert example("transcribe_with_genai.py", tmp_path, *sounds[1:]) == torch_texts(tmp_path, sounds[1:])
    assert example("transcribe_with_genai.py", tmp_path, *sounds[:2], "--beams", 4) == list(SENTENCES[:2])
