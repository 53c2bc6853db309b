"""Which kernel, tile and split a product gets: measured on this GPU if it was, else shipped."""

import functools
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from fuser.kernels import cache
from fuser.kernels.gpu import tiles
from fuser.kernels.gpu.devices import Device
from fuser.kernels.gpu.tiles import Tile
from fuser.kernels.variants import Problem

ALGORITHMS = ("gemv", "splitk", "gemm")


@dataclass(frozen=True)
class Plan:
    algorithm: str  # one of ALGORITHMS, or "atomic": splitk that adds its parts atomically
    tile: Tile
    split_k: int


@dataclass(frozen=True)
class Measured:
    """The fastest plan for one shape, with 4 bits and float16."""

    m: int
    n: int
    k: int
    plan: Plan


@functools.lru_cache(maxsize=4096)
def plan(problem: Problem, device: Device, algorithm: str | None = None) -> tuple[Plan, str]:
    """The plan for `problem`, with `algorithm` if one is named, and the reason for it."""
    m, n, k = problem.m, problem.n, problem.k
    nearest = _nearest(problem, device)
    if nearest is not None and algorithm in (None, nearest.plan.algorithm):
        best = nearest.plan
        if best.split_k > 1:
            # What carries over to another shape is the number of programs that filled the GPU.
            share = best.tile.programs(nearest.m, nearest.n) / max(best.tile.programs(m, n), 1)
            best = replace(best, split_k=max(1, min(round(best.split_k * share), best.tile.steps(k))))
        return best, f"measured on this GPU at M={nearest.m}, N={nearest.n}, K={nearest.k}"

    reason = "as named" if algorithm else f"shipped: gemv for one row, splitk up to {tiles.FEW_ROWS}"
    algorithm = algorithm or tiles.default_algorithm(m)
    tile = tiles.candidates(algorithm, m, device)[0]
    return Plan(algorithm, tile, tiles.default_split(algorithm, tile, m, n, k, device)), reason


@functools.cache
def measured(device: Device) -> tuple[Measured, ...]:
    return cache.load(_section(device), lambda section: _parse(section, device)) or ()


def save(device: Device, results: list[Measured]) -> None:
    cache.store(_section(device), [asdict(result) for result in results])
    forget()


def forget() -> None:
    """Read the cache again at the next product."""
    measured.cache_clear()
    plan.cache_clear()


def _nearest(problem: Problem, device: Device) -> Measured | None:
    if problem.bits != 4 or problem.dtype == "float32" or problem.n == 0:
        return None
    return min(
        (result for result in measured(device) if result.m == tiles.bucket(problem.m)),
        key=lambda result: abs(math.log(result.n / problem.n)) + abs(math.log(result.k / problem.k)),
        default=None,
    )


def _parse(section: Any, device: Device) -> tuple[Measured, ...]:
    results = []
    for entry in section:
        m, n, k, stored = entry["m"], entry["n"], entry["k"], entry["plan"]
        algorithm, tile, split_k = stored["algorithm"], Tile(**stored["tile"]), stored["split_k"]
        for size in (m, n, k, split_k, *asdict(tile).values()):
            if type(size) is not int or not 1 <= size < 2**31:
                raise ValueError(f"{size!r} is no size")
        # The kernels read without masks, which is safe only for tiles that the layout's padding covers.
        if algorithm not in ALGORITHMS or tile not in tiles.candidates(algorithm, m, device):
            raise ValueError(f"{algorithm!r} with {tile} is not a kernel of this version")
        results.append(Measured(m, n, k, Plan(algorithm, tile, split_k)))
    return tuple(results)


def _section(device: Device) -> str:
    return f"{device.name} / {device.arch}, {device.multiprocessors} multiprocessors"
