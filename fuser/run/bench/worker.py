"""What times one model. It lives in a process of its own, so that the memory it reports is the model's."""

import json
import statistics
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from fuser.results.runs import OperatorTime
from fuser.run.engine import Arrays, Engine, EngineError, SessionSettings, Shared

_PROFILED_RUNS = 5
# Their time is that of the nodes inside, listed as well. matchers.graph.ops would load onnx-ir.
_CONTAINERS = frozenset({"If", "Loop", "Scan"})


class Stopwatch:
    def load(self, path: Path, settings: SessionSettings) -> float:
        """Seconds until the session was ready."""
        self._path, self._settings = path, settings
        start = time.perf_counter()
        self._engine = Engine(path, settings)
        return time.perf_counter() - start

    def prepare(self, feed: Arrays, shared: Shared) -> None:
        """Make these the inputs of later calls, and warm up on them."""
        self._call = self._engine.prepare(feed, shared)
        # onnxruntime plans its memory in the first run on a shape, and allots it in the second.
        for _ in range(2):
            self._call()

    def time(self, seconds: float) -> float:
        """The median latency of runs repeated for this long, at least one."""
        latencies: list[float] = []
        end = time.perf_counter() + seconds
        while not latencies or time.perf_counter() < end:
            start = time.perf_counter()
            self._call()
            latencies.append(time.perf_counter() - start)
        return statistics.median(latencies)

    def profile(self, feed: Arrays, shared: Shared, prefix: Path) -> list[OperatorTime]:
        """Load the model again with the profiler on, which slows it: call this when all timing is done."""
        del self._engine, self._call
        self._engine = Engine(self._path, replace(self._settings, profile=prefix))
        self.prepare(feed, shared)
        for _ in range(_PROFILED_RUNS):
            self.time(0)
        return _by_operator(json.loads(Path(self._engine.session.end_profiling()).read_bytes()))


def _by_operator(events: list[dict[str, Any]]) -> list[OperatorTime]:
    runs = [event["ts"] for event in events if event["name"] == "model_run"]
    if len(runs) < _PROFILED_RUNS:
        raise EngineError("onnxruntime's profiler did not record every run")
    microseconds, calls = Counter[str](), Counter[str]()
    for event in (event for event in events if event["name"].endswith("_kernel_time")):
        op_type = event["args"]["op_name"]
        if event["ts"] >= runs[-_PROFILED_RUNS] and op_type not in _CONTAINERS:
            microseconds[op_type] += event["dur"]
            calls[op_type] += 1
    total = microseconds.total() or 1
    return [
        OperatorTime(op_type, calls[op_type] // _PROFILED_RUNS, spent / 1e6 / _PROFILED_RUNS, spent / total)
        for op_type, spent in microseconds.most_common()
    ]
