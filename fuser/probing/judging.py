"""Runs one trial on a runtime, and says what became of it."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from fuser.errors import FuserError
from fuser.operators.layer import Unreadable
from fuser.probing.layer_cases import WRITTEN, bookkeeping, layer_sample, written
from fuser.probing.runtimes import CPU, Provider, Results, Runtime
from fuser.probing.trials import Finding, Sample, Trial, plain_chain, sample
from fuser.run.isolation import Child, Crash, LimitError, Limits
from fuser.targets import LayerForm

# As a share of the largest output. Real faults are off by a tenth or more.
TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2, "int8": 4e-2}
_START_SECONDS = 120.0


class Judge:
    """Judges in a child process, so that a crash or a hang is a finding like any other.

    `start` opens the runtime there, and again in a new child whenever the last one has died.
    """

    def __init__(self, start: Callable[[], Runtime], timeout: float = 60.0) -> None:
        self._start, self._timeout = start, timeout

    def __enter__(self) -> Self:
        self._child = Child(quiet=True)
        self._child.limits = Limits(math.inf, _START_SECONDS)
        try:
            self._child.hold(_asking, self._start)
            self.version, self.device = self._ask(attrgetter("version", "description"))
        except FuserError as error:
            self._child.close()
            if isinstance(error, Crash | LimitError):
                fate = self._fate(error, _START_SECONDS)
                raise FuserError(f"cannot probe: before it ran any model, {fate}") from None
            raise
        self._child.limits = Limits(math.inf, self._timeout)
        return self

    def __exit__(self, *_: object) -> None:
        self._child.close()

    def finding(self, trial: Trial | LayerForm) -> Finding:
        try:
            finding: Finding = self._ask(judge if isinstance(trial, Trial) else judge_layer, trial)
        except (Crash, LimitError) as error:
            return Finding("crashed", self._fate(error, self._timeout))
        return finding

    def fuses_at_load(self) -> bool:
        with suppress(Crash, LimitError):
            return bool(self._ask(fuses_at_load))
        return False

    def _ask(self, question: Callable[..., object], *arguments: object) -> Any:
        if not self._child.is_alive:
            self._child.close()
            self.__enter__()
        return self._child.call("__call__", question, *arguments)

    def _fate(self, error: FuserError, seconds: float) -> str:
        if isinstance(error, LimitError):
            return f"the runtime hung for {seconds:g} s"
        return f"the runtime crashed with exit code {self._child.exit_code}"


def _asking(start: Callable[[], Runtime]) -> Callable[..., object]:
    """What the child holds: it puts a question to the runtime."""
    runtime = start()
    return lambda question, *arguments: question(runtime, *arguments)


def judge(runtime: Runtime, trial: Trial) -> Finding:
    built, form = sample(trial), trial.form
    try:
        results = runtime.run(built.model(), built.feeds)
    except Exception as error:  # Runtimes share no narrower base class.
        return Finding("refused", _gist(str(error)))
    error_share = relative_error(built, results)
    if not error_share <= TOLERANCES["int8" if form.accuracy == "int8" else form.dtype]:
        if not any(result.any() for run in results for result in run):
            return Finding("wrong", "the output is all zeros")
        return Finding("wrong", f"the output is off by {error_share:.0%} of its largest value")
    if form.accuracy == "int8" and _same_when_exact(runtime, trial, results):
        return Finding("ignored", "accuracy level 4 is ignored")
    return Finding("ok")


def judge_layer(runtime: Runtime, form: LayerForm) -> Finding:
    """Against the layer in standard operators, which onnxruntime's CPU provider runs unoptimized."""
    built = layer_sample(form)
    try:
        model = written(built, WRITTEN.get(form.operator))
    except Unreadable as error:
        return Finding("unwritten", str(error))
    standard = ir.serde.serialize_model(written(built, None)).SerializeToString()
    reference = Provider(CPU).session(standard, fallback=False, optimize=False)
    try:
        results = runtime.run(ir.serde.serialize_model(model), built.feeds, bookkeeping(model))
    except Exception as error:  # Runtimes share no narrower base class.
        return Finding("refused", _gist(str(error)))
    for place, (feed, run) in enumerate(zip(built.feeds, results, strict=True)):
        for index, (got, want) in enumerate(zip(run, reference.run(None, feed), strict=True)):
            if got.shape != want.shape:
                return Finding("wrong", "an output has another shape")
            if not np.isfinite(got).all():
                return Finding("wrong", "an output is not finite")
            wide = want.astype(np.float64)
            # Each row has its own size, or one outlier would excuse the others.
            shares = np.abs(got - wide).max(-1) / np.maximum(np.abs(wide).max(-1), 1)
            if built.unsettled and index == 0:
                shares[built.unsettled[place]] = 0
            if shares.max() > TOLERANCES["int8" if built.has("int8") else form.dtype]:
                return Finding("wrong", f"a row is off by {shares.max():.0%} of its largest value")
    return Finding("ok")


def relative_error(built: Sample, results: Results) -> float:
    """The worst error of any output, over that output's largest value."""
    errors = [
        np.abs(got.astype(np.float64) - want).max() / np.abs(want).max()
        if got.shape == want.shape
        else np.inf
        for run, expected in zip(results, built.expected, strict=True)
        for got, want in zip(run, expected, strict=True)
    ]
    return float(np.max(errors))


def _same_when_exact(runtime: Runtime, trial: Trial, results: Results) -> bool:
    """Whether level 4 rounded nothing in any node. Level 0 may sum in another order, or not load."""
    twin = sample(replace(trial, form=replace(trial.form, accuracy="exact")))
    if relative_error(twin, results) <= TOLERANCES["float32"]:
        return True
    with suppress(Exception):
        exact = runtime.run(twin.model(), twin.feeds)
        return all(map(np.array_equal, results[-1], exact[-1]))
    return False


def fuses_at_load(runtime: Runtime) -> bool:
    """Whether a plain DequantizeLinear and MatMul comes out with the error of int8 activations."""
    built = plain_chain()
    with suppress(Exception):
        error_share = relative_error(built, runtime.run(built.model(), built.feeds))
        return TOLERANCES["float32"] < error_share <= TOLERANCES["int8"]
    return False


def _gist(message: str) -> str:
    """A runtime's message ends with its cause, after source locations and C++ signatures."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    last = re.split(
        r" was false\. |Status Message: |\[ONNXRuntimeError\] : \d+ : \w+ : ", lines[-1] if lines else ""
    )
    causes = [line for line in lines if "Expected" in line or "expected" in line]
    text = causes[0] if len(last) == 1 and causes else last[-1]
    return f"refused ({text if len(text) <= 140 else '...' + text[-137:]})"
