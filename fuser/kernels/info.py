"""What would run on this machine, and why: the rows of `onnx-fuser info`."""

import itertools

from fuser.formats import ACCURACIES
from fuser.kernels import cache, crossovers, library, native
from fuser.kernels.dispatch import choose
from fuser.kernels.gpu import tuning as gpu
from fuser.kernels.variants import VARIANTS, Problem

SHOWN_ROWS = (1, 128)


def describe() -> list[tuple[str, str]]:
    """Pairs of a topic and a sentence."""
    rows = [("processor", crossovers.processor())]
    if reason := library.missing():
        rows += [
            ("native library", reason),
            ("without it", "fuser.kernels uses numpy, and models fused with --target fuser cannot run"),
        ]
    else:
        rows += _native_rows()
    for accuracy, m in itertools.product(ACCURACIES, SHOWN_ROWS):
        rows.append((f"{accuracy}, M={m}", _what_runs(Problem(m, 4096, 4096, accuracy=accuracy))))
    rows.append(("exact, N=16, K=65536", _what_runs(Problem(1, 16, 65536))))
    return rows + gpu.describe()


def _native_rows() -> list[tuple[str, str]]:
    isa = native.default_isa()
    obstacles = {v.family: native.unavailable(v) for v in VARIANTS if v.backend == "native"}
    best = next(name for name, obstacle in obstacles.items() if obstacle is None)
    obstacles[isa] = "in use" if isa == best else "in use, pinned by ONNX_FUSER_ISA"
    tuned = crossovers.apply(isa)
    return [
        ("native library", library.path()),
        *((name, state or "available") for name, state in obstacles.items()),
        ("threads", f"{native.threads()} for numpy arrays; the session's own inside onnxruntime"),
        (
            "tuning",
            str(cache.path()) if tuned else "shipped defaults; `onnx-fuser tune` measures this machine",
        ),
    ]


def _what_runs(problem: Problem) -> str:
    choice = choose(problem)
    return f"{choice.variant.name}, split_k {choice.split_k} ({choice.reason})"
