"""The jobs of the scale benchmark, each run in a process of its own so that its peak memory is its own."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Result = dict[str, Any]


@dataclass(frozen=True)
class Measured:
    wall_seconds: float
    """Of the whole process, imports included."""
    cpu_seconds: float
    peak_bytes: int
    """Resident, the pages of mapped files included."""
    result: Result


def measure(job: Callable[..., Result], *arguments: object) -> Measured:
    # A process inherits the peak of the one that started it, so a small one stands in between.
    done = subprocess.run(_command(_watch, job.__name__, *arguments), stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise SystemExit(f"{job.__name__} failed on {arguments[0]}")
    *_, result, usage = done.stdout.splitlines()
    return Measured(**json.loads(usage), result=json.loads(result))


def _command(job: Callable[..., Result], *arguments: object) -> list[str]:
    return [sys.executable, "-m", "benchmarks.scale_jobs", job.__name__, *map(str, arguments)]


def _watch(job: str, *arguments: str) -> Result:
    start = time.perf_counter()
    child = os.posix_spawn(sys.executable, _command(_JOBS[job], *arguments), os.environ)
    _, status, usage = os.wait4(child, 0)
    if status:
        raise SystemExit(f"the process ended with {os.waitstatus_to_exitcode(status)}")
    return {
        "wall_seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


def fuse(given: str, output: str, target: str) -> Result:
    from fuser import fuse

    start = time.perf_counter()
    report = fuse(given, output, target=target).report
    return {
        "seconds": time.perf_counter() - start,
        "fused": report.count("fused"),
        "proved": sum(weight.proof in ("bit-exact", "rounding") for weight in report.weights),
        "weights": len(report.weights),
        "nodes": sum(report.operators_before.values()),
    }


def slim(given: str, output: str) -> Result:
    import onnxslim

    onnxslim.slim(given, output)
    return {}


def run(model: str, target: str, logits_path: str) -> Result:
    import numpy as np
    import onnxruntime

    import fuser

    start = time.perf_counter()
    if target == "fuser":
        session = fuser.session(Path(model))
    else:
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    loaded = time.perf_counter() - start
    given = session.get_inputs()[0]
    states = np.random.default_rng(0).standard_normal((4, given.shape[1]), np.float32)
    np.save(logits_path, session.run(None, {given.name: states})[0])
    start = time.perf_counter()
    session.run(None, {given.name: states[:1]})
    return {"load_seconds": loaded, "token_seconds": time.perf_counter() - start}


_JOBS: dict[str, Callable[..., Result]] = {job.__name__: job for job in (_watch, fuse, slim, run)}

if __name__ == "__main__":
    print("", json.dumps(_JOBS[sys.argv[1]](*sys.argv[2:])), sep="\n", end="")
