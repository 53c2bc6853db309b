"""What times a model or a folder. It lives in a process of its own, so that the memory is theirs."""

import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fuser.results.runs import OperatorTime
from fuser.run.calls import Call
from fuser.run.engine import Arrays, Engine, EngineError, SessionSettings

_PROFILED_RUNS = 5
_KEPT_CALLS = 2  # the encoder's and the prompt's. A step's outputs serve only the next
# Their time is that of the nodes inside, listed as well. matchers.graph.ops would load onnx-ir.
_CONTAINERS = frozenset({"If", "Loop", "Scan"})


class Stopwatch:
    def load(self, paths: Mapping[str, Path], settings: SessionSettings) -> float:
        """Seconds until the sessions were ready."""
        self._paths, self._settings = paths, settings
        start = time.perf_counter()
        self._engines = {name: Engine(path, settings) for name, path in paths.items()}
        return time.perf_counter() - start

    def prepare(self, before: Sequence[Call], timed: Sequence[Call]) -> None:
        """Make the calls `before` once, and warm up on those that are to be timed."""
        earlier = self._run(before, [])
        if len(timed) == 1:
            self._call: Callable[[], object] = self._engines[timed[0].model].prepare(
                timed[0].feed(earlier), timed[0].shared
            )
        else:
            self._call = partial(self._run, timed, earlier)
        # onnxruntime plans its memory in the first run on a shape, and allots it in the second.
        for _ in range(2):
            self._call()

    def _run(self, calls: Sequence[Call], earlier: list[Arrays]) -> list[Arrays]:
        outputs = list(earlier)
        for call in calls:
            outputs.append(self._engines[call.model].run(call.feed(outputs), shared=call.shared))
            if len(outputs) > _KEPT_CALLS + 1:
                outputs[-2] = {}
        return outputs

    def time(self, seconds: float) -> float:
        """The median latency of runs repeated for this long, at least one."""
        latencies: list[float] = []
        end = time.perf_counter() + seconds
        while not latencies or time.perf_counter() < end:
            start = time.perf_counter()
            self._call()
            latencies.append(time.perf_counter() - start)
        return statistics.median(latencies)

    def profile(self, before: Sequence[Call], timed: Sequence[Call], prefix: Path) -> list[OperatorTime]:
        """Load the models again with the profiler on, which slows them: call this when all timing is done."""
        del self._engines, self._call
        self._engines = {
            name: Engine(path, replace(self._settings, profile=Path(f"{prefix}{number}")))
            for number, (name, path) in enumerate(self._paths.items())
        }
        self.prepare(before, timed)
        for _ in range(_PROFILED_RUNS):
            self.time(0)
        files = {name: Path(engine.session.end_profiling()) for name, engine in self._engines.items()}
        counts = Counter(call.model for call in timed).items()
        return _by_operator(x for name, count in counts for x in _nodes(files[name], count * _PROFILED_RUNS))


def _nodes(profile: Path, last_runs: int) -> list[dict[str, Any]]:
    events = json.loads(profile.read_bytes())
    runs = [event["ts"] for event in events if event["name"] == "model_run"]
    if len(runs) < last_runs:
        raise EngineError("onnxruntime's profiler did not record every run")
    return [x for x in events if x["name"].endswith("_kernel_time") and x["ts"] >= runs[-last_runs]]


def _by_operator(events: Iterable[dict[str, Any]]) -> list[OperatorTime]:
    microseconds, calls = Counter[str](), Counter[str]()
    for event in events:
        if (op_type := event["args"]["op_name"]) not in _CONTAINERS:
            microseconds[op_type] += event["dur"]
            calls[op_type] += 1
    total = microseconds.total() or 1
    return [
        OperatorTime(op_type, calls[op_type] // _PROFILED_RUNS, spent / 1e6 / _PROFILED_RUNS, spent / total)
        for op_type, spent in microseconds.most_common()
    ]
