"""`bench`: models timed in turns, so that a noisy machine slows all of them alike."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fuser.errors import FuserError
from fuser.results.bench import Bench, Load, Measurement, Timing
from fuser.runtime.bench.worker import Worker
from fuser.runtime.bench.workloads import SEQUENCE, Workload, feed_for, is_stepped
from fuser.runtime.engine import Arrays, EngineError, Settings
from fuser.runtime.inputs.feeds import Feed, Feeder
from fuser.runtime.inputs.given import Inputs, InputShapes
from fuser.runtime.sharing import buffers_of, can_share, in_buffers, pairs
from fuser.runtime.subjects import Subject

_SPARE_PLACES = 16


def bench(
    paths: Sequence[str | os.PathLike[str]],
    *,
    depth: Sequence[int] = (0,),
    profile: bool = False,
    threads: int | None = None,
    input_shapes: InputShapes | None = None,
    inputs: Inputs | None = None,
    rounds: int = 15,
    turn_seconds: float = 0.05,
    prompt: int = SEQUENCE,
    share_cache: bool = True,
) -> Bench:
    """Time each model as it would be deployed. In each round every model runs for one turn.

    Without `share_cache`, every cache grows by a copy, even where one buffer could be past and present.
    """
    if not paths:
        raise FuserError("bench needs at least one model")
    if not depth or min(depth) < 0:
        raise FuserError(f"depth must list context lengths of zero or more, not {list(depth)}")
    for name, count in (("threads", threads), ("rounds", rounds), ("prompt", prompt)):
        if count is not None and count < 1:
            raise FuserError(f"{name} must be at least 1, not {count}")

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnx-fuser-")))
        entrants = [
            _Entrant(Subject(path, "", folder / f"{index}.onnx"), input_shapes, inputs, share_cache)
            for index, path in enumerate(paths)
        ]
        workloads = [replace(each, prompt=prompt) for each in _workloads(entrants, sorted(set(depth)))]
        loads = tuple(entrant.start(stack, threads) for entrant in entrants)
        measurements = [_measure(entrants, workload, rounds, turn_seconds) for workload in workloads]
        if profile:
            measurements = [
                _profiled(each, workload, entrants, folder / "profile")
                for each, workload in zip(measurements, workloads, strict=True)
            ]
    return Bench(threads, rounds, loads, tuple(measurements))


class _Entrant:
    """One model, its inputs and its process."""

    def __init__(
        self, subject: Subject, input_shapes: InputShapes | None, inputs: Inputs | None, share_cache: bool
    ) -> None:
        self.label, self._subject = subject.label, subject
        with self.named():
            self.feeder = Feeder(subject, input_shapes, inputs)
        specs = self.feeder.specs
        self._buffers = buffers_of(specs) if share_cache and can_share(subject, specs) else []
        self.shared = pairs(self._buffers)

    def start(self, stack: ExitStack, threads: int | None) -> Load:
        """Load the model as it is, or else in the nearest way that onnxruntime accepts."""
        settings = Settings(tiled=self._subject.tiled, threads=threads)
        ways = [
            (None, False, settings),
            ("loads only without its stale value_info", True, settings),
            ("loads only with session.disable_quant_qdq, so in float", True, replace(settings, qdq=False)),
            ("loads only with graph optimization off", True, replace(settings, optimize=False)),
        ]
        refusals = []
        with self.named():
            for note, cleaned, way in ways:
                self.worker = Worker()  # a failed load leaves memory behind
                stack.callback(self.worker.close)
                try:
                    seconds = self.worker.load(self._subject.copy if cleaned else self._subject.path, way)
                    return Load(self.label, seconds, self.worker.rss(), note)
                except EngineError as error:
                    refusals.append(error)
                    self.worker.close()
            raise refusals[0]

    def feed(self, workload: Workload) -> Feed:
        with self.named():
            return feed_for(workload, self.feeder)

    def arrays(self, feed: Feed) -> Arrays:
        """A shared buffer has room to spare, as it has in use."""
        return in_buffers(feed, self._buffers, feed.sizes.total + _SPARE_PLACES, 0.0)

    @contextmanager
    def named(self, feed: Feed | None = None) -> Iterator[None]:
        try:
            yield
        except FuserError as error:
            where = f" on the inputs {feed.describe()}" if feed else ""
            raise FuserError(f"{self.label}{where}: {error}") from error


def _workloads(entrants: list[_Entrant], depths: list[int]) -> list[Workload]:
    plain = next((each for each in entrants if not is_stepped(each.feeder, depths_given=depths != [0])), None)
    if plain is None:
        return [Workload(kind, depth) for depth in depths for kind in ("decode", "prefill")]
    if depths != [0]:
        raise FuserError(f"--depth needs a KV cache that bench may fill, and {plain.label} has none")
    return [Workload("run", None)]


def _measure(entrants: list[_Entrant], workload: Workload, rounds: int, turn_seconds: float) -> Measurement:
    fed = []
    for entrant in entrants:
        feed = entrant.feed(workload)
        with entrant.named(feed):
            entrant.worker.prepare(entrant.arrays(feed), entrant.shared)
        fed.append((feed.describe(), feed.sizes.batch * feed.sizes.sequence))

    seconds = np.empty((len(entrants), rounds))
    for number in range(rounds):
        for index in np.roll(np.arange(len(entrants)), -number):  # no model always goes first
            with entrants[index].named():
                seconds[index, number] = entrants[index].worker.time(turn_seconds)

    timings = []
    for entrant, (shapes, tokens), own in zip(entrants, fed, seconds, strict=True):
        low, median, high = map(float, np.percentile(own, [25, 50, 75]))
        speedup = float(np.median(seconds[0] / own))
        rate = None if workload.depth is None else tokens / median
        timings.append(
            Timing(
                entrant.label,
                shapes,
                median,
                (high - low) / median,
                speedup,
                rate,
                entrant.worker.rss(),
                shared_cache=bool(entrant.shared),
            )
        )
    return Measurement(workload.kind, workload.depth, tuple(timings))


def _profiled(
    measurement: Measurement, workload: Workload, entrants: list[_Entrant], prefix: Path
) -> Measurement:
    timings = []
    for entrant, timing in zip(entrants, measurement.timings, strict=True):
        feed = entrant.feed(workload)
        with entrant.named():
            timings.append(
                replace(
                    timing, operators=entrant.worker.profile(entrant.arrays(feed), entrant.shared, prefix)
                )
            )
    return replace(measurement, timings=tuple(timings))
