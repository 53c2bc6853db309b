"""SmolLM2 as optimum exports it, and in int4 from onnxruntime's quantizer and by torchao."""

import shutil
from pathlib import Path

from benchmarks.hub import CACHE, cached, export_with_optimum, quantize_to_qdq

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = CACHE / "smollm2"


def exported(producer: str) -> Path:
    """The model as `float`, `qdq` or `torchao` writes it. The first call for each takes minutes."""
    exports = {"float": _export_float, "qdq": _export_qdq, "torchao": _export_torchao}
    return cached(FOLDER / f"{producer}.onnx", exports[producer])


def tokenizer_file() -> Path:
    return cached(FOLDER / "tokenizer.json", _download_tokenizer)


def _export_float(output: Path) -> None:
    export_with_optimum(NAME, "text-generation-with-past", output.parent / "optimum")
    (output.parent / "optimum" / "model.onnx").replace(output)


def _export_qdq(output: Path) -> None:
    quantize_to_qdq(exported("float"), output)


def _export_torchao(output: Path) -> None:
    from benchmarks.smollm2.torchao_export import export

    export(NAME, output)


def _download_tokenizer(output: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(NAME, "tokenizer.json"), output)
