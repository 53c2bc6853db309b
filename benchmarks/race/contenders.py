"""The ONNX models of a race: where each comes from, and how it is fused."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import fuser
from benchmarks.race.options import Options
from fuser.errors import FuserError

SHORT_TARGETS = {"fuser": "fuser", "onnxruntime": "stock"}


class MissingError(Exception):
    """A peer is not installed, or cannot be run."""


@dataclass(frozen=True)
class Fusion:
    target: str
    accuracy: str = "int8"
    shared_cache: bool = False
    cache_type: str | None = None
    last_logits: bool = False
    quantize: str | None = None

    @property
    def name(self) -> str:
        words = [SHORT_TARGETS[self.target], self.accuracy, "shared" * self.shared_cache, self.cache_type]
        return "-".join(
            filter(None, [*words, "last" * self.last_logits, self.quantize and f"q{self.quantize[-1]}"])
        )


@dataclass(frozen=True)
class Source:
    name: str
    find: Callable[[Options], Path]


@dataclass(frozen=True)
class Contender:
    name: str
    source: Source
    fusion: Fusion | None = None
    shares_as_given: bool = False  # its cache is bound as one buffer, although we did not fuse it

    @property
    def shared(self) -> bool:
        return self.fusion.shared_cache if self.fusion else self.shares_as_given

    def path(self, options: Options) -> Path:
        """A fused model is made on first use, and is then found by every part that needs it."""
        if self.fusion is None:
            return self.source.find(options)
        path = options.folder / "fused" / f"{self.source.name}-{self.fusion.name}.onnx"
        if not path.exists():
            print(f"fusing {path.name}", file=sys.stderr)
            path.parent.mkdir(parents=True, exist_ok=True)
            fuser.fuse(self.source.find(options), path, **vars(self.fusion))
        return path


def fused(source: Source, fusion: Fusion, prefix: str = "") -> Contender:
    return Contender(prefix + fusion.name, source, fusion)


def made(contenders: Iterable[Contender], options: Options) -> dict[Contender, Path]:
    """The files of the chosen contenders, without those that cannot be had."""
    paths = {}
    for contender in contenders:
        if contender.name in options.only:
            with excused(contender.name):
                paths[contender] = contender.path(options)
    return paths


@contextmanager
def excused(name: str) -> Iterator[None]:
    """The others go on when one contender fails, and the output says why it is absent."""
    try:
        yield
    except (FuserError, MissingError) as error:
        print(f"`{name}` is left out: {error}\n", flush=True)
