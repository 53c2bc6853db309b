"""OpenVINO as a contender, with or without NNCF's static int8."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.gemm_contenders import openvino
from benchmarks.measuring import Turn, turn_of
from benchmarks.models.hub import MissingError, cached
from benchmarks.models.samples import Samples
from benchmarks.race.contenders import Options, Source
from benchmarks.race.running import Batch, Step, Workload
from fuser.run.engine import Arrays


@dataclass(frozen=True)
class OpenVino:
    source: Source
    calibration: Samples | None = None

    @property
    def name(self) -> str:
        return "openvino-int8" if self.calibration else "openvino"

    def path(self, options: Options) -> Path:
        if not all(map(find_spec, ("openvino", "nncf"))):
            raise MissingError("it needs OpenVINO and NNCF: pip install '.[openvino]'")

        def convert(folder: Path) -> None:
            model = openvino().Core().read_model(self.source.find(options))
            if self.calibration:
                model = _quantized(model, self.calibration.calibrating())
            openvino().save_model(model, folder / "model.xml", compress_to_fp16=False)

        return cached(options.folder / "made" / f"{self.source.name}-{self.name}", convert) / "model.xml"

    def load(self, options: Options) -> "_Compiler":
        return _Compiler(self.path(options), options.threads)


def _quantized(model: Any, batch: Arrays) -> Any:
    nncf = import_module("nncf")  # after `openvino`, which has switched off the telemetry of both
    rows = [
        dict(zip(batch, row, strict=True)) for row in zip(*(x[:, None] for x in batch.values()), strict=True)
    ]
    return nncf.quantize(
        model, nncf.Dataset(rows), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(rows)
    )


class _Compiler:
    """Compiles for the very sizes of each feed, which is OpenVINO at its fastest."""

    def __init__(self, path: Path, threads: int) -> None:
        self._path, self._threads, self._core = path, threads, openvino().Core()
        self.size = path.with_suffix(".bin").stat().st_size

    def turn(self, workload: Workload) -> Turn:
        assert isinstance(workload, Batch)
        return turn_of(self._prepare(workload.feed()))

    def run(self, feed: Arrays) -> Arrays:
        return {port.any_name: array.copy() for port, array in self._prepare(feed)().items()}

    def bytes_read(self, step: Step) -> None:
        return None

    def notes(self) -> str:
        return ""

    def _prepare(self, feed: Arrays) -> Callable[[], Any]:
        model = self._core.read_model(self._path)
        model.reshape({name: array.shape for name, array in feed.items()})
        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": self._threads}
        # Its default for latency is one thread for each physical core, however many are asked for.
        config |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
        request = self._core.compile_model(model, "CPU", config).create_infer_request()
        return lambda: request.infer(feed, share_inputs=True, share_outputs=True)
