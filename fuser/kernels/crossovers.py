"""The sizes at which the native library changes kernel: its shipped defaults, or those measured here."""

import contextlib
import functools
import platform
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from fuser.formats import ACCURACIES
from fuser.kernels import cache, library
from fuser.kernels.tiled import MAX_DIMENSION


@dataclass(frozen=True)
class Crossovers:
    panel_rows: dict[str, int]  # per accuracy, the fewest rows that go to the panel kernel
    split_depth: int  # the least of K that a part is given when K is split unasked

    @classmethod
    def parse(cls, section: Any) -> Self:
        rows, depth = {name: section["panel_rows"][name] for name in ACCURACIES}, section["split_depth"]
        for value in (*rows.values(), depth):
            if type(value) is not int or not 1 <= value <= MAX_DIMENSION:
                raise ValueError(f"{value!r} is no size")
        return cls(rows, depth)


@functools.cache
def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@functools.cache
def apply(isa: str) -> bool:
    """Hand the cached crossovers of `isa` to the library, once. Tells whether there were any."""
    measured = cache.load(_device(isa), Crossovers.parse)
    values = measured and library.CTuning(*measured.panel_rows.values(), measured.split_depth)
    library.check(library.load().fuser_set_tuning(isa.encode(), values))
    return measured is not None


def in_use(isa: str) -> Crossovers:
    apply(isa)
    values = library.CTuning()
    library.check(library.load().fuser_get_tuning(isa.encode(), values))
    return Crossovers(
        {name: getattr(values, f"panel_rows_{name}") for name in ACCURACIES}, values.split_depth
    )


def save(isa: str, measured: Crossovers) -> None:
    cache.store(_device(isa), asdict(measured))
    apply.cache_clear()
    apply(isa)


def _device(isa: str) -> str:
    return f"{processor()} / {isa}"
