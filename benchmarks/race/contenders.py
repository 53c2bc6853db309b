"""What takes part in a race: the files that it starts from, the ways to fuse them, and other runtimes."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import fuser
from benchmarks.models.hub import MissingError
from benchmarks.race.running import OnnxModel
from fuser.errors import FuserError
from fuser.results.report import Report

SHORT_TARGETS = {"fuser": "fuser", "onnxruntime": "stock"}


@dataclass(frozen=True)
class Options:
    """What the command line tells every part."""

    rounds: int
    threads: int
    tokens: int
    folder: Path
    builder: Path | None
    llama_bench: Path | None
    gguf: Path | None
    earlier: Path | None
    llama_convert: Path | None
    plots: Path | None


@dataclass(frozen=True)
class Source:
    """A model as some producer wrote it."""

    name: str
    find: Callable[[Options], Path]
    tokenizer: Callable[[], Path] | None = None


@dataclass(frozen=True)
class Fusion:
    target: str
    accuracy: str = "int8"
    shared_cache: bool = False
    cache_type: str | None = None
    last_logits: bool = False
    quantize: str | None = None
    skip_padding: bool = False
    bits: float | None = None
    calibrate: str | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        """Only those that are set, so that an earlier release can take them too."""
        return {name: value for name, value in vars(self).items() if value}

    @property
    def name(self) -> str:
        words = [SHORT_TARGETS[self.target], self.accuracy, "shared" * self.shared_cache, self.cache_type]
        words += ["last" * self.last_logits, self.quantize and f"q{self.quantize[-1]}"]
        words += [f"b{self.bits:g}" if self.bits else None, "uncalibrated" * (self.calibrate == "none")]
        return "-".join(filter(None, [*words, "unpadded" * self.skip_padding]))


Loaded = TypeVar("Loaded", covariant=True)


class Contender(Protocol[Loaded]):
    """A row of a race. Either method raises MissingError if it cannot take part."""

    @property
    def name(self) -> str: ...

    def path(self, options: Options) -> Path:
        """Of its model, which is made on first use."""

    def load(self, options: Options) -> Loaded: ...


@dataclass(frozen=True)
class Onnx:
    """A contender in onnxruntime."""

    name: str
    source: Source
    fusion: Fusion | None = None
    shares_as_given: bool = False  # its cache is bound as one buffer, although we did not fuse it

    def path(self, options: Options) -> Path:
        if self.fusion is None:
            return self.source.find(options)
        if not self._output(options).exists():
            self.fuse(options)
        return self._output(options)

    def load(self, options: Options) -> OnnxModel:
        shares_cache = self.fusion.shared_cache if self.fusion else self.shares_as_given
        return OnnxModel(self.path(options), options.threads, shares_cache=shares_cache)

    def fuse(self, options: Options) -> Report:
        assert self.fusion
        path = self._output(options)
        print(f"fusing {path.name}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        return fuser.fuse(self.source.find(options), path, **self.fusion.keywords).report

    def _output(self, options: Options) -> Path:
        """Every part that needs the same fusion finds it here."""
        assert self.fusion
        return options.folder / "fused" / f"{self.source.name}-{self.fusion.name}.onnx"


def fused(source: Source, fusion: Fusion, prefix: str = "") -> Onnx:
    return Onnx(prefix + fusion.name, source, fusion)


C = TypeVar("C", bound=Contender[object])


@dataclass(frozen=True)
class Measurement(ABC, Generic[C]):
    """One thing that is measured for several forms of a model, and printed as Markdown."""

    source: Source
    contenders: Sequence[C]

    def prepare(self, chosen: Sequence[C], options: Options) -> None:
        """Makes what it needs beside the contenders' models."""

    @abstractmethod
    def run(self, chosen: Sequence[C], options: Options) -> None:
        """`chosen` are the contenders that were asked for, and whose models could be made."""


@contextmanager
def excused(name: str) -> Iterator[None]:
    """The others go on when one contender fails, and the output says why it is absent."""
    try:
        yield
    except (FuserError, MissingError) as error:
        print(f"`{name}` is left out: {error}\n", flush=True)


def verdict(met: bool, goal: str) -> str:
    return f"{'meets' if met else 'MISSES'} {goal}"
