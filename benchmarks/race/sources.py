"""The models that races start from. A new one has its export in benchmarks/models."""

from functools import partial
from pathlib import Path

import fuser
from benchmarks.models import hub, llama_shaped
from benchmarks.race.contenders import Options, Source


def _from_builder(options: Options) -> Path:
    given = options.builder or hub.from_genai_builder(hub.SMOLLM2, hub.SMOLLM2_FOLDER / "builder", "int4")
    return given / "model.onnx" if given.is_dir() else given


def _llama_1b(options: Options) -> Path:
    size = llama_shaped.Size(layers=16, hidden=2048, intermediate=8192, vocabulary=128256)
    write = partial(llama_shaped.write, size, key_heads=8)
    return hub.cached(options.folder / "made" / f"{size.name}.onnx", write)


def _latent(options: Options) -> Path:
    size = llama_shaped.Size(layers=3, hidden=2048, intermediate=8448, vocabulary=8192)
    return hub.cached(
        options.folder / "made" / f"latent-{size.name}.onnx", partial(llama_shaped.write_latent, size)
    )


def from_checkpoint(name: str, *, genai: bool = False) -> Source:
    """What `fuse hf:NAME --fast` writes: the folder for genai, or else its one model."""

    def find(options: Options) -> Path:
        folder = options.folder / "fused" / f"{name.partition('/')[2]}-fast"
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            fuser.fuse(f"hf:{name}", folder, fast=True, genai=genai)
        return folder if genai else folder / "model.onnx"

    return Source(name, find)


FLOAT = Source("smollm2-float", lambda _: hub.smollm2_float(), hub.smollm2_tokenizer)
TORCHAO = Source("smollm2-torchao", lambda _: hub.smollm2_torchao(), hub.smollm2_tokenizer)
QDQ = Source("smollm2-qdq", lambda _: hub.smollm2_qdq(), hub.smollm2_tokenizer)
LARGE = Source("smollm2-1.7b", lambda _: hub.smollm2_large(), hub.smollm2_tokenizer)
GPT2 = Source("gpt2", lambda _: hub.gpt2_float(), lambda: hub.gpt2_float().with_name("tokenizer.json"))
BUILDER = Source("smollm2-builder", _from_builder)
LLAMA_1B = Source("llama-1b", _llama_1b)
LATENT = Source("latent", _latent)
MINILM = Source("minilm", lambda _: hub.minilm_qdq())
MINILM_FLOAT = Source("minilm-float", lambda _: hub.minilm_float())
WHISPER_ENCODER = Source("whisper-encoder", lambda _: hub.whisper_qdq("encoder_model"))
WHISPER_DECODER = Source("whisper-decoder", lambda _: hub.whisper_qdq("decoder_model_merged"))
WHISPER = Source(
    "whisper",
    lambda _: hub.whisper_float("encoder_model").parent,
    lambda: hub.whisper_float("encoder_model").with_name("tokenizer.json"),
)
WHISPER_BUILDER = Source(
    "whisper-builder",
    lambda options: hub.from_genai_builder(hub.WHISPER, options.folder / "made" / "whisper-builder", "fp32"),
)
