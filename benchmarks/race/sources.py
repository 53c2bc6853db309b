"""The SmolLM2 files from which the ONNX contenders start."""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.race.contenders import MissingError, Source
from benchmarks.race.options import Options
from benchmarks.smollm2.exports import FOLDER, NAME, exported


def _builder(options: Options) -> Path:
    given = options.builder or FOLDER / "builder"
    if not given.exists():
        _build(given)
    return given / "model.onnx" if given.is_dir() else given


def _build(folder: Path) -> None:
    if importlib.util.find_spec("onnxruntime_genai") is None:
        raise MissingError("onnxruntime-genai is not installed, and no --builder was given")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", NAME, "-o", "built"]
        command += ["-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise MissingError(f"onnxruntime-genai's builder failed ({reason}); give its model as --builder")
        Path(scratch, "built").rename(folder)


FLOAT = Source("float", lambda _: exported("float"))
TORCHAO = Source("torchao", lambda _: exported("torchao"))
QDQ = Source("qdq", lambda _: exported("qdq"))
BUILDER = Source("builder", _builder)
