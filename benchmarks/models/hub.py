"""Models from the Hugging Face hub as ONNX files, made once and kept outside the checkout.

The first call for each takes minutes, and needs the `benchmarks` extra. Later ones do not, hence
the late imports.
"""

import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import onnx

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnx-fuser"
BLOCK_SIZE = 32
SMOLLM2, SMOLLM2_FOLDER = "HuggingFaceTB/SmolLM2-135M-Instruct", CACHE / "smollm2"
SMOLLM2_LARGE, SMOLLM2_LARGE_FOLDER = "HuggingFaceTB/SmolLM2-1.7B-Instruct", CACHE / "smollm2-1.7b"
_BERT, _MINILM = "google-bert/bert-base-uncased", "Xenova/all-MiniLM-L6-v2"
WHISPER, MINILM = "openai/whisper-tiny", "sentence-transformers/all-MiniLM-L6-v2"
_ENCODERS = CACHE / "newcomer"


class MissingError(Exception):
    """A model or a peer cannot be had here."""


def smollm2_float() -> Path:
    def export(output: Path) -> None:
        _export_with_optimum(SMOLLM2, "text-generation-with-past", output.parent / "optimum")
        (output.parent / "optimum" / "model.onnx").replace(output)

    return cached(SMOLLM2_FOLDER / "float.onnx", export)


def smollm2_qdq() -> Path:
    return cached(SMOLLM2_FOLDER / "qdq.onnx", partial(_quantize_to_qdq, smollm2_float))


def smollm2_torchao() -> Path:
    def export(output: Path) -> None:
        from benchmarks.models import torchao_export

        torchao_export.export(SMOLLM2, output)

    return cached(SMOLLM2_FOLDER / "torchao.onnx", export)


def smollm2_tokenizer() -> Path:
    return cached(SMOLLM2_FOLDER / "tokenizer.json", partial(_download, SMOLLM2, "tokenizer.json"))


def smollm2_large() -> Path:
    """In float32, from mobius, which never holds all of it in memory."""
    if not (folder := SMOLLM2_LARGE_FOLDER / "mobius").exists():
        raise MissingError(
            f"with the `checkpoints` extra, run mobius build --model {SMOLLM2_LARGE} --dtype f32 {folder}"
        )
    return folder / "model.onnx"


def gpt2_float() -> Path:
    export = partial(_export_with_optimum, "openai-community/gpt2", "text-generation-with-past")
    return cached(CACHE / "gpt2", export) / "model.onnx"


def minilm_float() -> Path:
    download = partial(_download, _MINILM, "onnx/model.onnx")
    return cached(_ENCODERS / "minilm_float.onnx", download)


def minilm_quantized() -> Path:
    """As it is published, with onnxruntime's dynamic int8."""
    return cached(
        _ENCODERS / "minilm_quantized.onnx", partial(_download, _MINILM, "onnx/model_quantized.onnx")
    )


def minilm_qdq() -> Path:
    return cached(_ENCODERS / "minilm.onnx", partial(_quantize_to_qdq, minilm_float))


def bert_float() -> Path:
    return (
        cached(_ENCODERS / "bert-base", partial(_export_with_optimum, _BERT, "feature-extraction"))
        / "model.onnx"
    )


def bert_tokenizer() -> Path:
    return cached(_ENCODERS / "bert-tokenizer.json", partial(_download, _BERT, "tokenizer.json"))


def vit_float() -> Path:
    export = partial(_export_with_optimum, "google/vit-base-patch16-224", "feature-extraction")
    return cached(_ENCODERS / "vit-base", export) / "model.onnx"


def whisper_float(part: str) -> Path:
    """`part` is the stem of a file of optimum's, such as encoder_model or decoder_model_merged."""
    folder = _ENCODERS / "whisper-float"
    if not (folder / "decoder_model_merged.onnx").exists():  # optimum writes it last
        _export_with_optimum(WHISPER, "automatic-speech-recognition-with-past", folder)
    return folder / f"{part}.onnx"


def whisper_qdq(part: str) -> Path:
    return cached(_ENCODERS / f"whisper_{part}.onnx", partial(_quantize_to_qdq, partial(whisper_float, part)))


def from_genai_builder(name: str, folder: Path, precision: str) -> Path:
    """The folder that onnxruntime-genai's builder writes for the CPU."""
    if folder.exists():
        return folder
    if importlib.util.find_spec("onnxruntime_genai") is None:
        raise MissingError("onnxruntime-genai is not installed")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", name, "-o", "built"]
        command += ["-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"]
        done = subprocess.run(command, cwd=work, capture_output=True, text=True)
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise MissingError(f"onnxruntime-genai's builder failed ({reason}); put its output in {folder}")
        Path(work, "built").rename(folder)
    return folder


def checkpoint(name: str) -> Path:
    """The folder with the weights, the config and the tokenizer."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


@contextmanager
def scratch() -> Iterator[Path]:
    """Beside the cache, because models take gigabytes, and the temporary folder may be memory."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        yield Path(folder)


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """Call `make` unless `path` exists. The model appears last, so an interrupted export is made again."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        model = Path(folder) / path.name
        try:
            make(model)
        except ModuleNotFoundError as error:
            raise SystemExit(f"making {path.name} needs {error.name}: pip install '.[benchmarks]'") from error
        for data in model.parent.glob(f"{path.name}.data"):
            data.replace(path.with_name(data.name))
        model.replace(path)
    return path


def _download(name: str, file: str, output: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(name, file), output)


def _export_with_optimum(name: str, task: str, folder: Path) -> None:
    """The same as `optimum-cli export onnx --opset 18`."""
    from optimum.exporters.onnx import main_export

    main_export(name, output=folder, task=task, opset=18, do_validation=False)


def _quantize_to_qdq(source: Callable[[], Path], output: Path) -> None:
    """Turn every constant MatMul weight into symmetric int4 behind a DequantizeLinear."""
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.getLogger().setLevel(logging.WARNING)  # the import set it to INFO, for every library
    model = onnx.load(source())
    if max(opset.version for opset in model.opset_import) < 18:
        # The quantizer relabels any model as opset 21, in which an older Unsqueeze or ReduceMean is invalid.
        model = onnx.version_converter.convert_version(model, 21)
    quantizer = MatMulNBitsQuantizer(
        model, block_size=BLOCK_SIZE, is_symmetric=True, quant_format=QuantFormat.QDQ
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(output), use_external_data_format=True)
