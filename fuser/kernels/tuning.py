"""`onnx-fuser tune`: measure where one native kernel overtakes another on this machine, and cache that."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fuser.formats import ACCURACIES
from fuser.kernels import cache, crossovers, library, native, prepare
from fuser.kernels.dispatch import Weight
from fuser.kernels.gpu import tuning as gpu
from fuser.kernels.variants import ALGORITHMS

ROWS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
SHAPES = ((2048, 4096), (1536, 576))  # N and K: a deep layer and a small one
PART_DEPTHS = (128, 256, 512, 1024, 2048, 4096, 8192)
SPLIT_ROWS = 32
ROTATED_BYTES = 48 << 20  # a model's weights come from memory, so more are cycled than most caches hold
ROUNDS = 15

Call = Callable[[], object]


def tune(progress: Callable[[int, int], None] | None = None) -> list[tuple[str, str]]:
    """Measure and cache the crossovers of the CPU and of any GPU. Gives pairs of a topic and a sentence."""
    rows = [] if library.missing() else _tune_native(progress)
    rows += gpu.tune(progress)
    if not rows:
        library.load()  # nothing here can be tuned, and this says why
    return [*rows, ("cache", str(cache.path()))]


def crossover(sizes: Sequence[int], gains: Sequence[float]) -> int:
    """The size from which a challenger should run, given its speed-up at each size.

    It is the one that gains most over all sizes, so a single noisy gain cannot move it far. If the
    challenger never pays, it is twice the largest size measured.
    """
    totals = [sum(map(math.log, gains[start:])) for start in range(len(sizes) + 1)]
    return [*sizes, 2 * sizes[-1]][totals.index(max(totals))]


def _tune_native(progress: Callable[[int, int], None] | None) -> list[tuple[str, str]]:
    isa = native.default_isa()
    done, total = itertools.count(1), len(SHAPES) * len(ACCURACIES) * len(ROWS) + len(PART_DEPTHS)

    def gain(incumbent: Call, challenger: Call) -> float:
        result = _speed_up(incumbent, challenger)
        if progress is not None:
            progress(next(done), total)
        return result

    panel_gains = dict.fromkeys(itertools.product(ACCURACIES, ROWS), 1.0)
    for n, k in SHAPES:
        stream, panel = (_rotation(n, k, f"{isa}-{algorithm}") for algorithm in ALGORITHMS)
        for accuracy, m in panel_gains:
            calls = (_call(weights, m, k, accuracy, 1) for weights in (stream, panel))
            panel_gains[accuracy, m] *= gain(*calls)
    panel_rows = {name: crossover(ROWS, [panel_gains[name, m] for m in ROWS]) for name in ACCURACIES}

    split_gains = []
    for depth in PART_DEPTHS:
        narrow = itertools.repeat(_weight(16, 2 * depth, isa))
        split_gains.append(gain(*(_call(narrow, SPLIT_ROWS, 2 * depth, "exact", parts) for parts in (1, 2))))
    split_depth = crossover(PART_DEPTHS, split_gains)

    crossovers.save(isa, crossovers.Crossovers(panel_rows, split_depth))
    return [
        ("measured", f"{crossovers.processor()}, {isa}, {native.threads()} threads"),
        *((accuracy, f"panels from {rows} rows") for accuracy, rows in panel_rows.items()),
        ("split-K", f"parts at least {split_depth} deep"),
    ]


def _weight(n: int, k: int, backend: str) -> Weight:
    rng = np.random.default_rng(0)
    b = np.frombuffer(rng.bytes(n * k // 2), np.uint8).reshape(n, k // 32, 16)
    return prepare(b, 1 + rng.random((n, k // 32), np.float32), k=k, block_size=32, backend=backend)


def _rotation(n: int, k: int, backend: str) -> Iterator[Weight]:
    return itertools.cycle([_weight(n, k, backend) for _ in range(1 + ROTATED_BYTES // (n * k // 2))])


def _call(weights: Iterator[Weight], m: int, k: int, accuracy: str, split_k: int) -> Call:
    a = np.random.default_rng(0).standard_normal((m, k), np.float32)
    return lambda: next(weights)(a, accuracy=accuracy, split_k=split_k)


def _speed_up(incumbent: Call, challenger: Call) -> float:
    """The median ratio of runs taken in pairs, so that a busy moment slows both."""

    def seconds(call: Call) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return statistics.median(seconds(incumbent) / seconds(challenger) for _ in range(ROUNDS))
