"""Tiny checkpoints with random weights, exported by optimum as a user would."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
SPECIAL = ("<pad>", "<end>", "<unk>")
LETTERS = "abcdefghijklmnopqrstuvwxyzĠ"


@pytest.fixture
def example(monkeypatch, capsys):
    """Run a script of examples/, and give the lines that it printed."""

    def run(name, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def save_tokenizer(folder, *, chats):
    import tokenizers
    import transformers

    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *LETTERS, "ab", "cd"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b"), ("c", "d")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    pad, end, unknown = SPECIAL
    wrapped = transformers.GPT2TokenizerFast(
        tokenizer_object=tokenizer, pad_token=pad, bos_token=end, eos_token=end, unk_token=unknown
    )
    if chats:
        wrapped.chat_template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    wrapped.save_pretrained(folder)


def checkpoint(folder, model_type, kind, **sizes):
    """Its weights are large, so that the likeliest token is seldom a close call."""
    pytest.importorskip("optimum.onnxruntime")
    import torch
    import transformers

    sizes |= {"vocab_size": 32, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        model_type, **sizes, max_position_embeddings=128, initializer_range=0.2, pad_token_id=0
    )
    torch.manual_seed(0)
    getattr(transformers, kind).from_config(config).save_pretrained(folder)
    save_tokenizer(folder, chats=model_type == "llama")
    return str(folder)


@pytest.fixture(scope="session", params=["llama", "gpt2"])
def decoder(request, tmp_path_factory):
    """The checkpoint's folder, and the export's."""
    folder = tmp_path_factory.mktemp(request.param)
    sizes = {"intermediate_size": 128, "num_key_value_heads": 2} if request.param == "llama" else {}
    source = checkpoint(
        folder / "checkpoint", request.param, "AutoModelForCausalLM", bos_token_id=1, eos_token_id=1, **sizes
    )
    from optimum.exporters.onnx import main_export

    main_export(source, folder / "exported", task="text-generation-with-past", do_validation=False)
    return source, folder / "exported"


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """A model with a Dense layer after its pooling, whose weights stay in a checkpoint; and its ONNX form."""
    library = pytest.importorskip("sentence_transformers")
    folder = tmp_path_factory.mktemp("embedder")
    model = library.SentenceTransformer(
        checkpoint(folder / "checkpoint", "bert", "AutoModel", intermediate_size=128), device="cpu"
    )
    model.append(pytest.importorskip("sentence_transformers.models").Dense(64, 16))
    model.save(str(folder / "whole"))
    library.SentenceTransformer(str(folder / "whole"), backend="onnx").save(str(folder / "exported"))
    return model, folder / "exported"
