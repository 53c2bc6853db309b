"""Contenders timed in turns, so that a noisy machine slows all of them alike."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

import onnxruntime

import fuser
from fuser.run.engine import Engine

Turn = Callable[[], float]
"""Runs one contender for a while, and returns the seconds that one run takes."""
Seconds = dict[str, list[float]]
"""For each contender, one figure a round."""

WARM_UP_SECONDS, BURST_SECONDS = 0.05, 0.25
_GLANCE_SECONDS, _MOST_GLANCES = 0.02, 100


class Deployed(Engine):
    """A session with onnxruntime's default options, as a user has it.

    Engine stops its threads' spinning after every run, which would cost each decode step a wake-up.
    """

    def __init__(self, path: Path, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        self.session = fuser.session(path, options)
        self._inputs = {value.name for value in self.session.get_inputs()}
        self._outputs = {value.name: value.type for value in self.session.get_outputs()}


def turn_of(call: Callable[[], object]) -> Turn:
    def turn() -> float:
        _repeat(call, WARM_UP_SECONDS)
        return _repeat(call, BURST_SECONDS)

    call()  # onnxruntime plans its memory in the first run on a shape, and allots it in the second
    return turn


def interleave(turns: Mapping[str, Turn], rounds: int) -> Seconds:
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
