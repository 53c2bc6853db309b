"""SmolLM2 in int4, exported by onnxruntime's quantizer and by torchao."""

import shutil
from pathlib import Path

from benchmarks.hub import CACHE, cached, export_with_optimum, quantize_to_qdq

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = CACHE / "smollm2"


def exported(producer: str) -> Path:
    """The model as `qdq` or `torchao` writes it. The first call for each takes minutes."""
    return cached(FOLDER / f"{producer}.onnx", {"qdq": _export_qdq, "torchao": _export_torchao}[producer])


def tokenizer_file() -> Path:
    return cached(FOLDER / "tokenizer.json", _download_tokenizer)


def _export_qdq(output: Path) -> None:
    export_with_optimum(NAME, "text-generation-with-past", output.parent / "float")
    quantize_to_qdq(output.parent / "float" / "model.onnx", output)


def _export_torchao(output: Path) -> None:
    from benchmarks.smollm2.torchao_export import export

    export(NAME, output)


def _download_tokenizer(output: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(NAME, "tokenizer.json"), output)
