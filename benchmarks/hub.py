"""Models from the Hugging Face hub as int4 QDQ ONNX files, made once and kept outside the checkout.

Making them needs the `benchmarks` extra. Using the cached files does not, hence the late imports.
"""

import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnx-fuser"
BLOCK_SIZE = 32


def cached(path: Path, make: Callable[[Path], None]) -> Path:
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


def export_with_optimum(name: str, task: str, folder: Path) -> None:
    """The same as `optimum-cli export onnx --opset 18`."""
    from optimum.exporters.onnx import main_export

    main_export(name, output=folder, task=task, opset=18, do_validation=False)


def quantize_to_qdq(source: Path, output: Path) -> None:
    """Turn every constant MatMul weight into symmetric int4 behind a DequantizeLinear."""
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.getLogger().setLevel(logging.WARNING)  # the import set it to INFO, for every library
    model = onnx.load(source)
    if max(opset.version for opset in model.opset_import) < 18:
        # The quantizer relabels any model as opset 21, in which an older Unsqueeze or ReduceMean is invalid.
        model = onnx.version_converter.convert_version(model, 21)
    quantizer = MatMulNBitsQuantizer(
        model, block_size=BLOCK_SIZE, is_symmetric=True, quant_format=QuantFormat.QDQ
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(output), use_external_data_format=True)
