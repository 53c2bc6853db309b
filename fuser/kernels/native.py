"""The C++ kernels as a backend for numpy arrays."""

import ctypes
import functools
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser.errors import FuserError
from fuser.formats import ACCURACIES, ZERO_POINTS
from fuser.kernels import crossovers, library
from fuser.kernels.operands import Operands
from fuser.kernels.tiled import MAX_DIMENSION, SCALE_TYPES, TileLayout, narrowest
from fuser.kernels.variants import ALGORITHMS, CPU_TYPES, Choice, Problem, Variant

ANY_ALGORITHM = -1
ANY_SPLIT = 0
MAX_THREADS = 1024
CODEBOOK = len(ZERO_POINTS)
"""In a problem's `zero_point`."""


def default_isa() -> str:
    """The instruction set that ONNX_FUSER_ISA pins, or else the best that runs here."""
    name = ctypes.c_char_p()
    library.check(library.load().fuser_default_isa(name))
    return (name.value or b"").decode()


def usable_cores() -> int:
    """Those that this process may run on, which in a container are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads() -> int:
    """ONNX_FUSER_THREADS, or else the processors that this process may use."""
    if named := os.environ.get("ONNX_FUSER_THREADS"):
        if not named.isdecimal() or len(named) > 9 or not 1 <= int(named) <= MAX_THREADS:
            raise FuserError(f"ONNX_FUSER_THREADS must be from 1 to {MAX_THREADS}, got {named!r}")
        return int(named)
    return min(usable_cores(), MAX_THREADS)


def unavailable(variant: Variant) -> str | None:
    if reason := library.missing():
        return reason
    error: bytes | None = library.load().fuser_check_isa(variant.family.encode())
    return error.decode() if error else None


def pick(problem: Problem, variants: list[Variant], split_k: int | None) -> Choice:
    """Ask the library, which must make the same choice for the operator, where there is no Python."""
    families = {variant.family for variant in variants}
    isa = default_isa() if len(families) > 1 else variants[0].family
    offered = {variant.algorithm: variant for variant in variants if variant.family == isa}
    forced = ALGORITHMS.index(variants[0].algorithm) if len(offered) == 1 else ANY_ALGORITHM
    plan = library.CPlan(forced, min(split_k or ANY_SPLIT, MAX_DIMENSION))
    source = "measured" if crossovers.apply(isa) else "shipped"
    library.check(library.load().fuser_plan(isa.encode(), _c_problem(problem, "float32"), plan))

    rows = crossovers.in_use(isa).panel_rows[problem.accuracy]
    reason = f"the {source} crossover to panels is at {rows} rows" if forced == ANY_ALGORITHM else "as named"
    if plan.split_k > 1 and split_k is None:
        reason += "; K is split, as N alone gives too few tasks"
    return Choice(offered[ALGORITHMS[plan.algorithm]], plan.split_k, reason)


def pack(operands: Operands) -> "TiledWeight":
    return TiledWeight(operands)


class TiledWeight:
    def __init__(self, operands: Operands) -> None:
        scales, zero_points = operands.scales.astype(np.float32), operands.zero_points
        floats = [scales]
        if operands.zero_point == "float":
            zero_points = zero_points.astype(np.float32)
            floats.append(zero_points)
        self._scale_type, self._codebook = narrowest(*floats), operands.codebook
        layout = TileLayout(
            operands.k, operands.bits, operands.block_size, operands.zero_point, self._scale_type
        )
        self._blob = layout.pack(operands.b, scales, zero_points)
        self._bias = None if operands.bias is None else np.array(operands.bias, np.float32, order="C")
        self._threads = threads()

    def __call__(self, a: NDArray[Any], problem: Problem, choice: Choice) -> NDArray[Any]:
        if not (a.flags.c_contiguous and a.flags.aligned):
            a = a.copy()
        result = np.empty((problem.m, problem.n), a.dtype)
        error = library.load().fuser_matmul(
            choice.variant.family.encode(),
            _c_problem(problem, self._scale_type, self._codebook),
            library.CPlan(ALGORITHMS.index(choice.variant.algorithm), choice.split_k),
            a.ctypes.data,
            self._blob.ctypes.data,
            self._blob.size,
            None if self._bias is None else self._bias.ctypes.data,
            result.ctypes.data,
            self._threads,
        )
        library.check(error)
        return result


@functools.lru_cache(maxsize=256)
def _c_problem(
    problem: Problem, scale_type: str, codebook: tuple[float, ...] | None = None
) -> library.CProblem:
    return library.CProblem(
        problem.m,
        problem.n,
        problem.k,
        problem.bits,
        problem.block_size,
        ZERO_POINTS.index(problem.zero_point) if codebook is None else CODEBOOK,
        SCALE_TYPES.index(scale_type),
        CPU_TYPES.index(problem.dtype),
        ACCURACIES.index(problem.accuracy),
        codebook or (),
    )
