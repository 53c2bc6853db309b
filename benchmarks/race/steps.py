"""Running a decoder step by step, on a growing cache or in one shared buffer."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.llama_shaped import HEAD_SIZE
from benchmarks.race.timing import Deployed, Turn, turn_of
from fuser.run.buffers import Buffer, in_buffers, pairs
from fuser.run.engine import Arrays
from fuser.run.inputs.feeds import Feed
from fuser.run.inputs.sizing import StepSizes

_TYPES: dict[str, type[np.generic]] = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_SPARE_PLACES = 16
TOKEN_IDS = 32000
"""Every vocabulary in the race is at least this large."""


@dataclass(frozen=True)
class Step:
    batch: int
    new: int
    past: int = 0

    @property
    def tokens(self) -> int:
        return self.batch * self.new

    def __str__(self) -> str:
        text = f"decode after {self.past:,}" if self.new == 1 else f"prompt of {self.new:,}"
        return text if self.batch == 1 else f"batch {self.batch}, {text}"


class Decoder:
    """Its inputs have the names that transformers gives them, and its heads have HEAD_SIZE features."""

    def __init__(self, path: Path, threads: int, shared: bool) -> None:
        self._engine = Deployed(path, threads)
        self._inputs = {value.name: value for value in self._engine.session.get_inputs()}
        self._caches = [
            Buffer(name, name.replace("past_key_values", "present"), axis=2)
            for name in self._inputs
            if name.startswith("past_key_values")
        ]
        self._buffers = self._caches if shared else []

    def cache_bytes(self, step: Step) -> int:
        shape, dtype = self._cache_form(step.batch, step.past + step.new)
        return len(self._caches) * math.prod(shape) * dtype.itemsize

    def turn(self, step: Step) -> Turn:
        """Repeats one step on random values. Every contender gets the same ones."""
        random = np.random.default_rng(0)
        feed = self._feed(random.integers(0, TOKEN_IDS, (step.batch, step.new)), step.past)
        if embedded := self._inputs.get("inputs_embeds"):
            feed[embedded.name] = random.standard_normal(
                (step.batch, step.new, embedded.shape[2]), np.float32
            )
        shape, dtype = self._cache_form(step.batch, step.past)
        past = random.standard_normal(shape, np.float32)
        feed |= self._cache(past.astype(dtype), step.past + step.new + _SPARE_PLACES)
        return turn_of(self._engine.prepare(feed, pairs(self._buffers)))

    def read(self, chunks: list[NDArray[np.int64]]) -> list[NDArray[np.float32]]:
        """The logits of each chunk of one text. A chunk sees the earlier ones only through the cache."""
        cache = self._cache(np.zeros(*self._cache_form(1, 0)), sum(map(len, chunks)))
        logits, seen = [], 0
        for chunk in chunks:
            outputs = self._engine.run(self._feed(chunk[None], seen) | cache, shared=pairs(self._buffers))
            cache = {each.past: outputs[each.present] for each in self._caches}
            logits.append(outputs["logits"][0])
            seen += len(chunk)
        return logits

    def _cache_form(self, batch: int, length: int) -> tuple[tuple[int, ...], np.dtype[Any]]:
        first = self._inputs[self._caches[0].past]
        return (batch, first.shape[1], length, HEAD_SIZE), np.dtype(_TYPES[first.type])

    def _cache(self, past: NDArray[Any], capacity: int) -> Arrays:
        """Each layer has its own copy, or they would all be read from the processor's cache."""
        arrays = {each.past: past.copy() for each in self._caches}
        return in_buffers(Feed(StepSizes(len(past), 0, past.shape[2]), arrays), self._buffers, capacity, 0.0)

    @staticmethod
    def _feed(tokens: NDArray[np.int64], seen: int) -> Arrays:
        batch, new = tokens.shape
        return {
            "input_ids": tokens,
            "attention_mask": np.ones((batch, seen + new), np.int64),
            "position_ids": np.tile(np.arange(seen, seen + new, dtype=np.int64), (batch, 1)),
        }
