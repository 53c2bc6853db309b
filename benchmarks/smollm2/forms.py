"""One export, and the ways of fusing it that are compared."""

from pathlib import Path

import fuser
from benchmarks.smollm2.exports import exported
from fuser.results.report import Report

AS_EXPORTED = "as exported"
FUSIONS = {
    "stock exact": ("onnxruntime", "exact"),
    "stock int8": ("onnxruntime", "int8"),
    "fuser exact": ("fuser", "exact"),
    "fuser int16": ("fuser", "int16"),
    "fuser int8": ("fuser", "int8"),
}


class Forms:
    """Fuses on first use, into `folder`. Nothing fused is cached: the fuser is what is measured."""

    def __init__(self, producer: str, folder: Path) -> None:
        self.producer = producer
        self._original = exported(producer)
        self._folder = folder
        self._fused: dict[str, tuple[Path, Report]] = {}

    def path(self, form: str) -> Path:
        return self._original if form == AS_EXPORTED else self._fuse(form)[0]

    def report(self, form: str) -> Report:
        return self._fuse(form)[1]

    def _fuse(self, form: str) -> tuple[Path, Report]:
        if form not in self._fused:
            target, accuracy = FUSIONS[form]
            path = self._folder / f"{target}_{accuracy}.onnx"
            self._fused[form] = (
                path,
                fuser.fuse(self._original, path, target=target, accuracy=accuracy).report,
            )
        return self._fused[form]
