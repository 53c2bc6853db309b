"""What the benchmarks share: timing in turns, the machine's bandwidth, and tables to paste into the docs."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

Turn = Callable[[], float]
"""Runs one contender for a while, and returns the seconds that one run takes."""
Seconds = dict[str, list[float]]
"""For each contender, one figure a round."""

WARM_UP_SECONDS, BURST_SECONDS = 0.05, 0.25
_WARM_SECONDS = 1.0  # so long a run gains nothing from another before it
_GLANCE_SECONDS, _MOST_GLANCES = 0.02, 100


def turn_of(call: Callable[[], object]) -> Turn:
    def turn() -> float:
        first = _repeat(call, WARM_UP_SECONDS)
        return first if first > _WARM_SECONDS else _repeat(call, BURST_SECONDS)

    call()  # onnxruntime plans its memory in the first run on a shape, and allots it in the second
    return turn


def interleave(turns: Mapping[str, Turn], rounds: int) -> Seconds:
    """The contenders take turns, so that a noisy machine slows all of them alike."""
    names = list(turns)
    seconds: Seconds = {name: [] for name in names}
    for number in range(rounds):
        for name in reversed(names) if number % 2 else names:  # so that a drift favours neither end
            wait_until_idle()
            seconds[name].append(turns[name]())
    return seconds


def wait_until_idle() -> None:
    """The threads of the last contender spin for a while, and would take the cores from the next."""
    for _ in range(_MOST_GLANCES):
        before = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - before < _GLANCE_SECONDS / 10:
            return
    raise SystemExit("idle threads keep spinning, so no timing would be fair; is OMP_WAIT_POLICY set?")


def _repeat(call: Callable[[], object], seconds: float) -> float:
    """The mean, because that is what llama-bench reports."""
    start, runs = time.perf_counter(), 0
    while not runs or time.perf_counter() - start < seconds:
        call()
        runs += 1
    return (time.perf_counter() - start) / runs


def read_bandwidth(threads: int, megabytes: int) -> float:
    """Bytes per second: the best of several passes over more than the cache holds."""
    parts = [np.ones((megabytes << 20) // threads, np.uint8) for _ in range(threads)]
    best = math.inf
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            best = min(best, time.perf_counter() - start)
    return sum(part.size for part in parts) / best


def file_bytes(model: Path) -> int:
    """With its external data."""
    return sum(file.stat().st_size for file in model.parent.glob(f"{model.name}*"))


def print_row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print_row(row)
    print(flush=True)
