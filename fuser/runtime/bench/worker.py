"""One model in a process of its own, so that the memory it reports is the model's.

`Worker` is the parent's handle. It sends (method, arguments) to a `_Host` and gets back (error, result).
"""

import json
import os
import pickle
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from fuser.errors import FuserError
from fuser.results.bench import OperatorTime
from fuser.runtime.engine import Arrays, Engine, EngineError, Settings, Shared

_PROFILED_RUNS = 5
_CONTAINERS = frozenset({"If", "Loop", "Scan"})  # their time is that of the nodes inside, listed as well


class Worker:
    def __init__(self) -> None:
        # The child finds modules where this process does, and not in the current folder (-P).
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )

    def load(self, path: Path, settings: Settings) -> float:
        """Seconds until the session was ready."""
        return float(self._ask("load", path, settings))

    def prepare(self, feed: Arrays, shared: Shared) -> None:
        """Make these the inputs of later calls, and warm up on them."""
        self._ask("prepare", feed, shared)

    def time(self, seconds: float) -> float:
        """The median latency of runs repeated for this long, at least one."""
        return float(self._ask("time", seconds))

    def rss(self) -> int:
        return int(psutil.Process(self._process.pid).memory_info().rss)

    def profile(self, feed: Arrays, shared: Shared, prefix: Path) -> tuple[OperatorTime, ...]:
        """Load the model again with the profiler on, which slows it: call this when all timing is done."""
        return tuple(self._ask("profile", feed, shared, prefix))

    def close(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)

    def _ask(self, method: str, *arguments: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((method, arguments), self._process.stdin)
            self._process.stdin.flush()
            error, result = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise FuserError(f"the process that ran it died with status {self._process.wait()}") from None
        if error:
            raise error
        return result


class _Host:
    def load(self, path: Path, settings: Settings) -> float:
        self._path, self._settings = path, settings
        start = time.perf_counter()
        self._engine = Engine(path, settings)
        return time.perf_counter() - start

    def prepare(self, feed: Arrays, shared: Shared) -> None:
        self._call = self._engine.prepare(feed, shared)
        # onnxruntime plans its memory in the first run on a shape, and allots it in the second.
        for _ in range(2):
            self._call()

    def time(self, seconds: float) -> float:
        latencies: list[float] = []
        end = time.perf_counter() + seconds
        while not latencies or time.perf_counter() < end:
            start = time.perf_counter()
            self._call()
            latencies.append(time.perf_counter() - start)
        return statistics.median(latencies)

    def profile(self, feed: Arrays, shared: Shared, prefix: Path) -> list[OperatorTime]:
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


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    host = _Host()
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                pickle.dump((None, getattr(host, method)(*arguments)), replies)
            except FuserError as error:
                pickle.dump((error, None), replies)
            replies.flush()
