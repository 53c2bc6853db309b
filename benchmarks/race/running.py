"""What a contender is timed on, and how an ONNX model runs it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

import fuser
from benchmarks.measuring import Turn, file_bytes, turn_of
from benchmarks.models.llama_shaped import HEAD_SIZE
from fuser.run.engine import Arrays, Engine
from fuser.run.inputs.feeds import Buffer, Feed, in_buffers, pairs
from fuser.run.inputs.sizing import StepSizes

_TYPES: dict[str, type[np.generic]] = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_SPARE_PLACES = 16
_ROTARY_TABLES = (7, 8)  # among the inputs of GroupQueryAttention
TOKEN_IDS = 32000
"""Every vocabulary in the race is at least this large."""


class Workload(Protocol):
    """A column of a race, which prints as its heading."""

    @property
    def work(self) -> int:
        """In one run, in the unit of the table."""

    def call(self, model: "OnnxModel") -> Callable[[], object]:
        """One run. Every contender gets the same values."""


@dataclass(frozen=True)
class Step:
    """One run of a decoder."""

    batch: int
    new: int
    past: int = 0

    @property
    def work(self) -> int:
        return self.batch * self.new

    def __str__(self) -> str:
        text = f"decode after {self.past:,}" if self.new == 1 else f"prompt of {self.new:,}"
        return text if self.batch == 1 else f"batch {self.batch}, {text}"

    def call(self, model: "OnnxModel") -> Callable[[], object]:
        return Decoder(model).repeating(self)


@dataclass(frozen=True)
class Batch:
    """One run of a model that keeps no state."""

    title: str
    work: int
    feed: Callable[[], Arrays]

    def __str__(self) -> str:
        return self.title

    def call(self, model: "OnnxModel") -> Callable[[], object]:
        return model.prepare(self.feed())


class Runner(Protocol):
    """A contender that is loaded."""

    size: int

    def turn(self, workload: Workload) -> Turn: ...

    def bytes_read(self, step: Step) -> int | None:
        """From memory, in that step. None where that is not known."""

    def notes(self) -> str:
        """To print below the tables."""


class OnnxModel(Engine):
    """A session with onnxruntime's default options, as a user has it.

    Engine stops its threads' spinning after every run, which would cost each decode step a wake-up.
    """

    def __init__(
        self, path: Path, threads: int, *, shares_cache: bool = False, optimize: bool = True
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = fuser.session(path, options)
        self._inputs = {value.name for value in self.session.get_inputs()}
        self._outputs = {value.name: value.type for value in self.session.get_outputs()}
        self._path, self.size, self.shares_cache = path, file_bytes(path), shares_cache

    def turn(self, workload: Workload) -> Turn:
        return turn_of(workload.call(self))

    def bytes_read(self, step: Step) -> int | None:
        # A growing cache is also copied, and onnxruntime rewrites the weights of a plain export.
        return _weight_bytes(self._path) + Decoder(self).cache_bytes(step) if self.shares_cache else None

    def notes(self) -> str:
        return ""


class Decoder:
    """Its inputs have the names that transformers gives them, and its heads have HEAD_SIZE features."""

    def __init__(self, model: OnnxModel) -> None:
        self._engine = model
        self._inputs = {value.name: value for value in self._engine.session.get_inputs()}
        self._caches = [
            Buffer(name, name.replace("past_key_values", "present"), axis=2)
            for name in self._inputs
            if name.startswith("past_key_values")
        ]
        self._buffers = self._caches if model.shares_cache else []

    def cache_bytes(self, step: Step) -> int:
        shape, dtype = self._cache_form(step.batch, step.past + step.new)
        return len(self._caches) * math.prod(shape) * dtype.itemsize

    def repeating(self, step: Step) -> Callable[[], object]:
        """One step on random values."""
        random = np.random.default_rng(0)
        feed = self._feed(random.integers(0, TOKEN_IDS, (step.batch, step.new)), step.past)
        if embedded := self._inputs.get("inputs_embeds"):
            feed[embedded.name] = random.standard_normal(
                (step.batch, step.new, embedded.shape[2]), np.float32
            )
        shape, dtype = self._cache_form(step.batch, step.past)
        past = random.standard_normal(shape, np.float32)
        feed |= self._cache(past.astype(dtype), step.past + step.new + _SPARE_PLACES)
        return self._engine.prepare(feed, pairs(self._buffers))

    def reader(self, capacity: int) -> Callable[[NDArray[np.int64]], NDArray[np.float32]]:
        """Gives the logits of each next chunk of a text, which sees earlier ones only through the cache."""
        cache, seen = self._cache(np.zeros(*self._cache_form(1, 0)), capacity), 0

        def read(chunk: NDArray[np.int64]) -> NDArray[np.float32]:
            nonlocal cache, seen
            outputs = self._engine.run(self._feed(chunk[None], seen) | cache, shared=pairs(self._buffers))
            cache, seen = {each.past: outputs[each.present] for each in self._caches}, seen + len(chunk)
            return np.asarray(outputs["logits"][0])

        return read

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


def _weight_bytes(path: Path) -> int:
    """Of the initializers, without the tables in which a step only looks up a row."""
    return sum(
        value.const_value.nbytes
        for value in ir.load(path).graph.initializers.values()
        if value.const_value is not None and not _is_only_looked_up(value)
    )


def _is_only_looked_up(value: ir.Value) -> bool:
    return all(
        "Gather" in node.op_type
        or (node.op_type == "GroupQueryAttention" and index in _ROTARY_TABLES)
        or (node.op_type == "Reshape" and _is_only_looked_up(node.outputs[0]))
        for node, index in value.uses()
    )
