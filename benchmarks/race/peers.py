"""The contenders that other tools make, and that onnxruntime runs."""

import logging
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from benchmarks.models.hub import MissingError, cached
from benchmarks.race.contenders import Fusion, Onnx, Options, Source
from benchmarks.race.running import OnnxModel

OPTIMIZER = "optimizer-int8"


def optimized(float_model: Callable[[], Path], family: str, heads: int, hidden: int) -> Onnx:
    """Through onnxruntime's transformer optimizer, which names the family, and its dynamic int8."""

    def optimize(output: Path) -> None:
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        logging.getLogger().setLevel(logging.ERROR)
        quantize_dynamic(
            optimize_model(str(float_model()), family, heads, hidden).model,
            output,
            op_types_to_quantize=["MatMul", "Attention"],  # an integer convolution is slower than a float one
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )

    def find(options: Options) -> Path:
        return cached(options.folder / "made" / f"{float_model().stem}-{OPTIMIZER}.onnx", optimize)

    return Onnx(OPTIMIZER, Source(OPTIMIZER, find))


@dataclass(frozen=True)
class Earlier:
    """A model as the onnx-fuser of `--earlier` fuses it, on that one's kernels."""

    source: Source
    fusion: Fusion
    name = "earlier"

    def path(self, options: Options) -> Path:
        def fuse(folder: Path) -> None:
            folder.mkdir()
            paths = str(self.source.find(options)), str(folder / "model.onnx")
            self._evaluate(f"fuser.fuse(*{paths!r}, **{self.fusion.keywords!r}) and ''", options)

        if options.earlier is None:
            raise MissingError("no --earlier was given")
        return cached(options.folder / "made" / f"{self.source.name}-{self.name}", fuse) / "model.onnx"

    def load(self, options: Options) -> OnnxModel:
        library = self._evaluate("fuser.ops_library_path()", options)
        return OnnxModel(self.path(options), options.threads, library=library)

    def _evaluate(self, expression: str, options: Options) -> str:
        command = [str(options.earlier), "-I", "-c", f"import fuser; print({expression})"]
        return output_of(command).stdout.strip()


def output_of(command: Sequence[object]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            check=True,
        )
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", str(error)).strip().rpartition("\n")[2]
        raise MissingError(f"{command[0]} failed: {reason}") from error
