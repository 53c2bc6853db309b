"""Runs one case on a runtime, and says what became of it."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fuser.operators.layer import Unreadable
from fuser.probing.backends import Backend, Results
from fuser.probing.cases import Case, Finding
from fuser.probing.layer_cases import WRITTEN, bookkeeping, layer_sample, written
from fuser.probing.providers import CPU, Provider
from fuser.probing.samples import Sample, plain_chain, sample
from fuser.targets import LayerForm

# As a share of the largest output. Real faults are off by a tenth or more.
TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2, "int8": 4e-2}


def judge(backend: Backend, case: Case) -> Finding:
    built, form = sample(case), case.form
    try:
        results = backend.run(built.model(), built.feeds)
    except Exception as error:  # Runtimes share no narrower base class.
        return Finding("refused", _gist(str(error)))
    error_share = relative_error(built, results)
    if not error_share <= TOLERANCES["int8" if form.accuracy == "int8" else form.dtype]:
        if not any(result.any() for run in results for result in run):
            return Finding("wrong", "the output is all zeros")
        return Finding("wrong", f"the output is off by {error_share:.0%} of its largest value")
    if form.accuracy == "int8" and _same_when_exact(backend, case, results):
        return Finding("ignored", "accuracy level 4 is ignored")
    return Finding("ok")


def judge_layer(backend: Backend, form: LayerForm) -> Finding:
    """Against the layer in standard operators, which onnxruntime's CPU provider runs unoptimized."""
    built = layer_sample(form)
    try:
        model = written(built, WRITTEN.get(form.operator))
    except Unreadable as error:
        return Finding("unwritten", str(error))
    standard = ir.serde.serialize_model(written(built, None)).SerializeToString()
    reference = Provider(CPU).session(standard, fallback=False, optimize=False)
    try:
        results = backend.run(ir.serde.serialize_model(model), built.feeds, bookkeeping(model))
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
            if shares.max() > TOLERANCES[form.dtype]:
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


def _same_when_exact(backend: Backend, case: Case, results: Results) -> bool:
    """Whether level 4 rounded nothing in any node. Level 0 may sum in another order, or not load."""
    twin = sample(replace(case, form=replace(case.form, accuracy="exact")))
    if relative_error(twin, results) <= TOLERANCES["float32"]:
        return True
    with suppress(Exception):
        exact = backend.run(twin.model(), twin.feeds)
        return all(map(np.array_equal, results[-1], exact[-1]))
    return False


def fuses_at_load(backend: Backend) -> bool:
    """Whether a plain DequantizeLinear and MatMul comes out with the error of int8 activations."""
    built = plain_chain()
    with suppress(Exception):
        error_share = relative_error(built, backend.run(built.model(), built.feeds))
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
