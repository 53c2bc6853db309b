"""The probe's child process. It greets, then answers each line of JSON on its input with one of its own."""

import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from fuser.errors import FuserError
from fuser.probing.backends import Backend, Results, open_backend
from fuser.probing.cases import Case, Finding
from fuser.probing.samples import Sample, plain_chain, sample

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
    """Whether level 4 rounded nothing, in some node. Level 0 may sum in another order, or not load."""
    twin = sample(replace(case, form=replace(case.form, accuracy="exact")))
    if relative_error(twin, results) <= TOLERANCES["float32"]:
        return True
    with suppress(Exception):
        exact = backend.run(twin.model(), twin.feeds)
        return any(map(np.array_equal, results[-1], exact[-1]))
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


def serve(start: Callable[[], Backend]) -> None:
    # Runtimes print to standard output, so the answers get a copy of it and the rest goes to the errors.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def answer(fields: dict[str, Any]) -> None:
        print(json.dumps(fields), file=answers, flush=True)

    try:
        backend = start()
    except FuserError as error:
        answer({"error": str(error)})
        return
    answer({"version": backend.version})
    for line in sys.stdin:
        request = json.loads(line)
        if request == "fuses_at_load":
            answer({"fuses_at_load": fuses_at_load(backend)})
        else:
            answer(asdict(judge(backend, Case.from_json(request))))


if __name__ == "__main__":
    serve(lambda: open_backend(sys.argv[1]))
