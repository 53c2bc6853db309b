"""`bench`: models timed in turns, so that a noisy machine slows all of them alike."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fuser.errors import FuserError
from fuser.io import Loadable
from fuser.report.measurements import PrintableBench
from fuser.results.runs import Bench, Measurement, Timing
from fuser.run.bench.timed import Timed, TimedFolder, TimedModel
from fuser.run.generation import in_folder, is_folder
from fuser.run.inputs.feeds import Feeder
from fuser.run.inputs.given import Inputs, InputShapes
from fuser.run.measured import MeasuredModel

SEQUENCE = 128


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

    The folder of an encoder-decoder is timed as a whole, and the given inputs are its encoder's.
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
        given: dict[str, Any] = {"input_shapes": input_shapes, "inputs": inputs, "depth": int(depths.max())}
        models: list[Timed]
        if any(map(is_folder, paths)):
            models = [TimedFolder(in_folder(x, folder, **given)[0], share_cache=share_cache) for x in paths]
        else:
            measured = (MeasuredModel(x, f"model {n}", folder / f"{n}.onnx") for n, x in enumerate(paths, 1))
            models = [TimedModel(x, partial(Feeder, **given), share_cache=share_cache) for x in measured]
        # If one of them is no decoder, all are timed in a single run.
        workloads = min((model.workloads(np.unique(depths).tolist()) for model in models), key=len)
        loads = tuple(model.start(stack, threads) for model in models)
        found = [_measure(models, *workload, prompt, rounds, turn_seconds) for workload in workloads]
        if profile:
            found = [_profiled(each, models, prompt, folder / "profile") for each in found]
    return PrintableBench(threads, rounds, loads, tuple(found))


def _measure(
    models: list[Timed], kind: str, depth: int | None, prompt: int, rounds: int, turn_seconds: float
) -> Measurement:
    fed = []
    for model in models:
        model.call("prepare", work=(work := model.work(kind, depth, prompt)))
        fed.append((work.inputs, work.tokens))

    seconds = np.empty((len(models), rounds))
    for number in range(rounds):
        for index in np.roll(np.arange(len(models)), -number):  # no model always goes first
            seconds[index, number] = models[index].call("time", turn_seconds)

    timings = []
    for model, (shapes, tokens), own in zip(models, fed, seconds, strict=True):
        low, median, high = map(float, np.percentile(own, [25, 50, 75]))
        spread, speedup = (high - low) / median, float(np.median(seconds[0] / own))
        rate, rss = None if tokens is None else tokens / median, model.child.rss()
        timings.append(
            Timing(model.label, shapes, median, spread, speedup, rate, rss, shared_cache=model.shares_cache)
        )
    return Measurement(kind, depth, tuple(timings))


def _profiled(found: Measurement, models: list[Timed], prompt: int, prefix: Path) -> Measurement:
    profiles = (x.call("profile", prefix, work=x.work(found.kind, found.depth, prompt)) for x in models)
    timings = (replace(x, operators=tuple(each)) for x, each in zip(found.timings, profiles, strict=True))
    return replace(found, timings=tuple(timings))
