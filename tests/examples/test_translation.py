"""T5's recipes in docs/guide/translate.md, on the real flan-t5-small. `.ci/recipes` installs their needs."""

import shutil

import pytest

import fuser

CHECKPOINT = "google/flan-t5-small"
PROMPTS = (
    "translate English to German: The house is wonderful, but the weather was cold all week.",
    "Answer the question step by step. Why do leaves fall from the trees in autumn?",
)


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    """The export's folder, and the float model's texts."""
    export = pytest.importorskip("optimum.exporters.onnx").main_export
    import transformers

    folder = tmp_path_factory.mktemp("translator")
    export(CHECKPOINT, folder, task="text2text-generation-with-past", do_validation=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(CHECKPOINT)
    answers = [model.generate(**tokenizer(x, return_tensors="pt"), max_new_tokens=48)[0] for x in PROMPTS]
    return folder, tokenizer.batch_decode(answers, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("script", "target", "unread"),
    [
        ("translate_with_onnxruntime.py", "onnxruntime", ("decoder_model.onnx", "*_with_past_*")),
        ("translate_with_optimum.py", "fuser", ("*_merged.onnx",)),
    ],
    ids=["onnxruntime", "optimum"],
)
def test_a_shared_cache_gives_the_float_models_text(tmp_path, example, translator, script, target, unread):
    exported, expected = translator
    source = shutil.copytree(exported, tmp_path / "in", ignore=shutil.ignore_patterns(*unread))
    fuser.fuse(source, tmp_path / "fused", target=target, shared_cache=True)
    assert [line for prompt in PROMPTS for line in example(script, tmp_path / "fused", prompt)] == expected
