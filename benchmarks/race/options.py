"""What the command line tells every part."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    only: Sequence[str]
    rounds: int
    threads: int
    tokens: int
    folder: Path
    prepare: bool
    builder: Path | None
    llama_bench: Path | None
    gguf: Path
