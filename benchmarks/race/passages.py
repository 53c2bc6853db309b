"""How far a decoder strays from the float model on texts of several kinds, whichever runtime runs it."""

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from benchmarks import models
from benchmarks.models.hub import cached
from benchmarks.race.contenders import Options, Source
from benchmarks.race.quality import divergences, log_softmax, tokenizer_of
from benchmarks.race.running import OnnxModel

KINDS = ("prose", "code", "dialogue", "french", "technical", "news")
"""Each has a model-written passage."""
TOKENS = 512
_FOLDER = Path(models.__file__).with_name("passages")
_ROWS = 8  # so few stay in the processor's cache

Tokens = NDArray[np.int64]


class Reader(Protocol):
    def logits(self, tokens: Tokens) -> NDArray[np.float32]:
        """At every position of a text."""


@dataclass(frozen=True)
class Loss:
    by_kind: dict[str, float]
    """The mean KL of a passage."""
    agreement: float
    """The share of positions with the same likeliest token."""

    @property
    def kl(self) -> float:
        return float(np.mean(list(self.by_kind.values())))


@dataclass(frozen=True)
class Passages:
    reference: Source
    kinds: Sequence[str] = KINDS

    def prepare(self, options: Options) -> list[tuple[Tokens, Path]]:
        """Each passage, and the file with the float model's log-probabilities on it."""

        @cache
        def model() -> OnnxModel:
            return OnnxModel(self.reference.find(options), options.threads, optimize=False)

        def saved(kind: str) -> tuple[Tokens, Path]:
            text = (_FOLDER / f"{kind}.txt").read_text(encoding="utf-8")
            tokens = np.array(tokenizer.encode(text).ids[:TOKENS], np.int64)
            name = f"{self.reference.name}-{kind}-{zlib.crc32(tokens.tobytes()):08x}.npy"
            path = options.folder / "made" / name
            return tokens, cached(path, lambda output: np.save(output, log_softmax(model().logits(tokens))))

        tokenizer = tokenizer_of(self.reference)
        return [saved(kind) for kind in self.kinds]

    def loss(self, model: Path, load: Callable[[], Reader], options: Options) -> Loss:
        """It is kept until the model's file or a passage changes."""
        references = self.prepare(options)
        key = repr([str(model), model.stat().st_mtime_ns, *(path.name for _, path in references)])
        saved = cached(
            options.folder / "made" / "losses" / f"{model.stem}-{zlib.crc32(key.encode()):08x}.json",
            lambda path: path.write_text(json.dumps(asdict(self._measure(load(), references)))),
        )
        return Loss(**json.loads(saved.read_text()))

    def _measure(self, reader: Reader, references: list[tuple[Tokens, Path]]) -> Loss:
        by_kind, agreements = {}, []
        for kind, (tokens, path) in zip(self.kinds, references, strict=True):
            ours, original = reader.logits(tokens), np.load(path, mmap_mode="r")
            rows = [slice(start, start + _ROWS) for start in range(0, len(tokens), _ROWS)]
            each = np.concatenate([divergences(log_softmax(ours[x]), original[x]) for x in rows])
            by_kind[kind] = float(each.mean())
            agreements.append(ours.argmax(-1) == original.argmax(-1))
        return Loss(by_kind, float(np.concatenate(agreements).mean()))
