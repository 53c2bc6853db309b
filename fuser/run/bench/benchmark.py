"""`bench`: models timed in turns, so that a noisy machine slows all of them alike."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fuser.errors import FuserError
from fuser.formats import SHARED_CACHE
from fuser.io import Loadable
from fuser.report.measurements import PrintableBench
from fuser.results.runs import Bench, Load, Measurement, Timing
from fuser.run.bench.worker import Stopwatch
from fuser.run.engine import EngineError, SessionSettings
from fuser.run.inputs.feeds import Feed, Feeder, buffers_of, in_buffers, pairs
from fuser.run.inputs.given import ADVICE, Inputs, InputShapes
from fuser.run.inputs.sizing import StepSizes
from fuser.run.isolation import Child
from fuser.run.measured import MeasuredModel

SEQUENCE = 128
_SPARE_PLACES = 16


class TimedModel:
    """One model, with its inputs and its process.

    A workload is a kind and a depth: "prefill" or "decode" after so many tokens, or else "run" and None.
    """

    def __init__(
        self, measured: MeasuredModel, feeder: Callable[[MeasuredModel], Feeder], *, share_cache: bool
    ) -> None:
        self.label, self._measured = measured.label, measured
        with self._named():
            self.feeder = feeder(measured)
        is_in_place = all(state.is_in_place for state in measured.interface.states if state.is_cache)
        can_share = is_in_place or measured.is_marked(SHARED_CACHE)
        self.buffers = buffers_of(measured.interface) if share_cache and can_share else []

    def start(self, stack: ExitStack, threads: int | None) -> Load:
        """Load the model as it is, or else in the nearest way that onnxruntime accepts."""
        plain = SessionSettings(tiled=self._measured.tiled, threads=threads)
        attempts = {
            None: plain,
            "loads only without its stale value_info": plain,
            "loads only with session.disable_quant_qdq, so in float": replace(plain, qdq=False),
            "loads only with graph optimization off": replace(plain, optimize=False),
        }
        refusals = []
        with self._named():
            for note, settings in attempts.items():
                self.child = Child()  # a failed load leaves memory behind
                stack.callback(self.child.close)
                self.child.limits = self.feeder.limits
                self.child.hold(Stopwatch)
                try:
                    path = self._measured.copy if note else self._measured.path
                    return Load(self.label, self.child.call("load", path, settings), self.child.rss(), note)
                except EngineError as error:
                    refusals.append(error)
                    self.child.close()
            raise refusals[0]

    def feed(self, kind: str, depth: int | None, prompt: int) -> Feed:
        feeder, wanted = self.feeder, StepSizes(batch=1, sequence=prompt)
        with self._named():
            if depth is None:
                return feeder.feed(wanted)
            # The given shapes choose the batch and the prompt's length. The rest follows from them.
            fitted = feeder.fit(wanted)
            # Decoding follows at least one token. With none, a merged decoder would take its prompt branch.
            new, past = (1, max(depth, 1)) if kind == "decode" else (fitted.sequence, depth)
            step = StepSizes(fitted.batch, new, past, fitted.encoded)
            feed = feeder.feed(step, given=feeder.lasting)
            if depth and feed.sizes.past != depth:
                raise FuserError(
                    f"its cache has the fixed length {feed.sizes.past}, so --depth does not apply"
                )
            return feed

    def call(self, method: str, *arguments: object, feed: Feed | None = None) -> Any:
        """A method of its Stopwatch. A shared buffer has room to spare, as it has in use."""
        if feed is not None:
            arrays = in_buffers(feed, self.buffers, feed.sizes.total + _SPARE_PLACES, 0.0)
            arguments = arrays, pairs(self.buffers), *arguments
        with self._named(feed):
            return self.child.call(method, *arguments)

    @contextmanager
    def _named(self, feed: Feed | None = None) -> Iterator[None]:
        try:
            yield
        except FuserError as error:
            where = f" on the inputs {feed.describe()} {ADVICE}" if feed else ""
            raise FuserError(f"{self.label}{where}: {error}") from error


def bench(
    *paths: Loadable,
    depth: int | Sequence[int] = 0,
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
    depths = np.ravel(depth)
    if not depths.size or depths.dtype.kind not in "iu" or depths.min() < 0:
        raise FuserError(f"depth must list context lengths of zero or more, not {depths.tolist()}")
    for name, count in (("threads", threads), ("rounds", rounds), ("prompt", prompt)):
        if count is not None and count < 1:
            raise FuserError(f"{name} must be at least 1, not {count}")

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnx-fuser-")))
        feeder = partial(Feeder, input_shapes=input_shapes, inputs=inputs, depth=int(depths.max()))
        models = [
            TimedModel(
                MeasuredModel(path, f"model {n}", folder / f"{n}.onnx"), feeder, share_cache=share_cache
            )
            for n, path in enumerate(paths, 1)
        ]
        workloads = _workloads(models, np.unique(depths).tolist())
        loads = tuple(model.start(stack, threads) for model in models)
        found = [_measure(models, *workload, prompt, rounds, turn_seconds) for workload in workloads]
        if profile:
            found = [_profiled(each, models, prompt, folder / "profile") for each in found]
    return PrintableBench(threads, rounds, loads, tuple(found))


def _workloads(models: list[TimedModel], depths: list[int]) -> list[tuple[str, int | None]]:
    plain = next((each for each in models if not _is_stepped(each.feeder, depths_given=depths != [0])), None)
    if plain is None:
        return [(kind, depth) for depth in depths for kind in ("decode", "prefill")]
    if depths != [0]:
        raise FuserError(f"--depth needs a KV cache that bench may fill, and {plain.label} has none")
    return [("run", None)]


def _measure(
    models: list[TimedModel], kind: str, depth: int | None, prompt: int, rounds: int, turn_seconds: float
) -> Measurement:
    fed = []
    for model in models:
        model.call("prepare", feed=(feed := model.feed(kind, depth, prompt)))
        fed.append((feed.describe(), feed.sizes.batch * feed.sizes.sequence))

    seconds = np.empty((len(models), rounds))
    for number in range(rounds):
        for index in np.roll(np.arange(len(models)), -number):  # no model always goes first
            seconds[index, number] = models[index].call("time", turn_seconds)

    timings = []
    for model, (shapes, tokens), own in zip(models, fed, seconds, strict=True):
        low, median, high = map(float, np.percentile(own, [25, 50, 75]))
        spread, speedup = (high - low) / median, float(np.median(seconds[0] / own))
        rate, rss = None if depth is None else tokens / median, model.child.rss()
        timings.append(
            Timing(model.label, shapes, median, spread, speedup, rate, rss, shared_cache=bool(model.buffers))
        )
    return Measurement(kind, depth, tuple(timings))


def _profiled(found: Measurement, models: list[TimedModel], prompt: int, prefix: Path) -> Measurement:
    profiles = (x.call("profile", prefix, feed=x.feed(found.kind, found.depth, prompt)) for x in models)
    timings = (replace(x, operators=tuple(each)) for x, each in zip(found.timings, profiles, strict=True))
    return replace(found, timings=tuple(timings))


def _is_stepped(feeder: Feeder, *, depths_given: bool) -> bool:
    """Whether this is a decoder whose past and tokens are ours to choose. --depth overrules a given past."""
    given = feeder.given
    return feeder.interface.is_decoder and not any(
        (spec.name in given.arrays and spec.per_step)
        or (spec.name in given.shapes and spec.state and spec.state.is_cache and not depths_given)
        for spec in feeder.interface.inputs
    )
