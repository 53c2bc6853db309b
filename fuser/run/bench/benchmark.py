"""`bench`: models timed in turns, so that a noisy machine slows all of them alike."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from fuser.errors import FuserError
from fuser.io import Loadable
from fuser.report.measurements import PrintableBench
from fuser.results.runs import Bench, Measurement, Timing
from fuser.run.bench.timed import SEQUENCE, TimedModel, Workload, is_stepped
from fuser.run.inputs.given import Inputs, InputShapes
from fuser.run.measured import MeasuredModel


def bench(
    paths: Sequence[Loadable],
    *,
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
        loaded = (
            MeasuredModel(path, f"model {index}", folder / f"{index}.onnx")
            for index, path in enumerate(paths, 1)
        )
        models = [TimedModel(each, input_shapes, inputs, share_cache, int(depths.max())) for each in loaded]
        workloads = [replace(x, prompt=prompt) for x in _workloads(models, np.unique(depths).tolist())]
        loads = tuple(model.start(stack, threads) for model in models)
        measurements = [_measure(models, workload, rounds, turn_seconds) for workload in workloads]
        if profile:
            measurements = [
                _profiled(each, workload, models, folder / "profile")
                for each, workload in zip(measurements, workloads, strict=True)
            ]
    return PrintableBench(threads, rounds, loads, tuple(measurements))


def _workloads(models: list[TimedModel], depths: list[int]) -> list[Workload]:
    plain = next((each for each in models if not is_stepped(each.feeder, depths_given=depths != [0])), None)
    if plain is None:
        return [Workload(kind, depth) for depth in depths for kind in ("decode", "prefill")]
    if depths != [0]:
        raise FuserError(f"--depth needs a KV cache that bench may fill, and {plain.label} has none")
    return [Workload("run", None)]


def _measure(models: list[TimedModel], workload: Workload, rounds: int, turn_seconds: float) -> Measurement:
    fed = []
    for model in models:
        feed = model.feed(workload)
        with model.named(feed):
            model.worker.prepare(model.arrays(feed), model.shared)
        fed.append((feed.describe(), feed.sizes.batch * feed.sizes.sequence))

    seconds = np.empty((len(models), rounds))
    for number in range(rounds):
        for index in np.roll(np.arange(len(models)), -number):  # no model always goes first
            with models[index].named():
                seconds[index, number] = models[index].worker.time(turn_seconds)

    timings = []
    for model, (shapes, tokens), own in zip(models, fed, seconds, strict=True):
        low, median, high = map(float, np.percentile(own, [25, 50, 75]))
        speedup = float(np.median(seconds[0] / own))
        rate = None if workload.depth is None else tokens / median
        timings.append(
            Timing(
                model.label,
                shapes,
                median,
                (high - low) / median,
                speedup,
                rate,
                model.worker.rss(),
                shared_cache=bool(model.shared),
            )
        )
    return Measurement(workload.kind, workload.depth, tuple(timings))


def _profiled(
    measurement: Measurement, workload: Workload, models: list[TimedModel], prefix: Path
) -> Measurement:
    timings = []
    for model, timing in zip(models, measurement.timings, strict=True):
        feed = model.feed(workload)
        with model.named():
            timings.append(
                replace(timing, operators=model.worker.profile(model.arrays(feed), model.shared, prefix))
            )
    return replace(measurement, timings=tuple(timings))
