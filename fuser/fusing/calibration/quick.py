"""A temporary int8 copy of a large model, which writes its texts in a quarter of the memory, and sooner."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fuser import io
from fuser.fusing.calibration.runner import Runner
from fuser.fusing.options import Options
from fuser.kernels import library
from fuser.pipeline import run
from fuser.run.measured import MeasuredModel


@contextmanager
def quick_copy(
    model: io.Loadable, options: Options, changes: Mapping[str, Any], scratch: Path
) -> Iterator[Runner]:
    """`changes` are the options that give it another interface."""
    plain = replace(
        options,
        target="onnxruntime" if library.missing() else "fuser",
        runtime_version=None,
        quantize="int8",
        accuracy="int8",
        bits=None,
        skip=frozenset({"recover"}),
        cache_type=None,
        progress=None,
        gives_caches=frozenset(),
        implied=frozenset(),
        **dict.fromkeys(("shared_cache", "last_logits", "skip_padding", "genai", "whisper", "check"), False),
    )
    with TemporaryDirectory(dir=scratch) as folder:
        _write(model, replace(plain, **changes), path := Path(folder, "int8.onnx"))
        yield Runner(MeasuredModel(path, "", path))


def _write(model: io.Loadable, options: Options, path: Path) -> None:
    source = io.load(model)
    run(source.model, options.job(source.path, path), ())
    io.save(source.model, path, source=source, external_data=True)
