"""What a contender is timed on, and how an ONNX model runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

import fuser
from benchmarks.measuring import Turn, file_bytes, turn_of
from fuser.run.engine import Arrays, Engine
from fuser.run.inputs.feeds import Feeder, in_buffers, pairs, shareable
from fuser.run.inputs.sizing import StepSizes
from fuser.run.measured import MeasuredModel

_SPARE_PLACES = 16
_ROTARY_TABLES = (7, 8)  # among the inputs of GroupQueryAttention
_ROUTERS = ("TopK", "QMoE", "MoE")
_MOST_TOKENS = 16384
"""In a whole batch. It sets the memory that made-up inputs may take."""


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
        self,
        path: Path,
        threads: int,
        *,
        shares_cache: bool = False,
        optimize: bool = True,
        library: str | None = None,
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")  # a copy of every weight
        if library is None:
            self.session = fuser.session(path, options)
        else:
            options.register_custom_ops_library(library)
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._inputs = {value.name for value in self.session.get_inputs()}
        self._outputs = {value.name: value.type for value in self.session.get_outputs()}
        self._path, self.size, self.shares_cache = path, file_bytes(path), shares_cache

    @cached_property
    def measured(self) -> MeasuredModel:
        return MeasuredModel(self._path, "", self._path)

    def turn(self, workload: Workload) -> Turn:
        return turn_of(workload.call(self))

    def logits(self, tokens: NDArray[np.int64]) -> NDArray[np.float32]:
        """At every position of a text."""
        return Decoder(self).reader(len(tokens))(tokens)

    def bytes_read(self, step: Step) -> int | None:
        # A growing cache is also copied, and onnxruntime rewrites the weights of a plain export.
        # Of a mixture of experts, a step reads only those that its router picks.
        if not self.shares_cache or any(node.op_type in _ROUTERS for node in self.measured.model.graph):
            return None
        return _weight_bytes(self.measured.model) + Decoder(self).cache_bytes(step)

    def notes(self) -> str:
        return ""


class Decoder:
    """Feeds a model as `bench` does: its states and their outputs are found by data flow."""

    def __init__(self, model: OnnxModel) -> None:
        self._engine, self._feeder = model, Feeder(model.measured, depth=_MOST_TOKENS)
        self._buffers = shareable(model.measured) if model.shares_cache else []
        self._presents = self._feeder.interface.presents

    def cache_bytes(self, step: Step) -> int:
        arrays = self._feeder.feed(StepSizes(step.batch, 1, step.past + step.new)).arrays
        return sum(arrays[name].nbytes for name in self._presents)

    def repeating(self, step: Step) -> Callable[[], object]:
        """One step on random values."""
        feed = self._feeder.feed(StepSizes(step.batch, step.new, step.past))
        arrays = in_buffers(feed, self._buffers, feed.sizes.total + _SPARE_PLACES, 0.0)
        return self._engine.prepare(arrays, pairs(self._buffers))

    def reader(self, capacity: int) -> Callable[[NDArray[np.int64]], NDArray[np.float32]]:
        """Gives the logits of each next chunk of a text, which sees earlier ones only through the states."""
        empty, seen = in_buffers(self._feeder.feed(StepSizes(1, 1)), self._buffers, capacity, 0.0), 0
        states = {name: np.zeros_like(empty[name]) for name in self._presents}

        def read(chunk: NDArray[np.int64]) -> NDArray[np.float32]:
            nonlocal states, seen
            feed = self._feeder.feed(StepSizes(1, len(chunk), seen), without=states).arrays
            outputs = self._engine.run(
                feed | states | {"input_ids": chunk[None]}, shared=pairs(self._buffers)
            )
            states, seen = {past: outputs[name] for past, name in self._presents.items()}, seen + len(chunk)
            return np.asarray(outputs["logits"][0])

        return read


def _weight_bytes(model: ir.Model) -> int:
    """Of the initializers, without the tables in which a step only looks up a row."""
    return sum(
        value.const_value.nbytes
        for value in model.graph.initializers.values()
        if value.const_value is not None and not _is_only_looked_up(value)
    )


def _is_only_looked_up(value: ir.Value) -> bool:
    return all(
        "Gather" in node.op_type
        or (node.op_type == "GroupQueryAttention" and index in _ROTARY_TABLES)
        or (node.op_type == "Reshape" and _is_only_looked_up(node.outputs[0]))
        for node, index in value.uses()
    )
