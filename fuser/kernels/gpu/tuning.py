"""The GPUs' part of `onnx-fuser tune` and `onnx-fuser info`."""

import itertools
from collections.abc import Callable

from fuser.kernels.gpu import devices, plans
from fuser.kernels.gpu.devices import Device
from fuser.kernels.variants import Problem

SHAPES = ((4096, 4096), (11008, 4096), (4096, 11008))  # N and K of Llama-2-7B's layers
ROWS = tuple(2**power for power in range(11))


def tune(progress: Callable[[int, int], None] | None = None) -> list[tuple[str, str]]:
    """Measure each kind of GPU here, and cache the winners. Without a GPU there is nothing to do."""
    if _no_gpu():
        return []
    from fuser.kernels.gpu import search

    gpus = _gpus()
    done, total = itertools.count(1), len(gpus) * len(SHAPES) * len(ROWS)
    for device, place in gpus.items():
        results = []
        for n, k in SHAPES:
            for result in search.measure(n, k, ROWS, place, device):
                results.append(result)
                if progress is not None:
                    progress(next(done), total)
        plans.save(device, results)
    return describe()


def describe() -> list[tuple[str, str]]:
    """What would run on each kind of GPU here, and why."""
    if reason := _no_gpu():
        return [("triton", f"unavailable: {reason}")]
    rows = []
    for device, place in _gpus().items():
        rows.append((place, f"{device.name}, {device.arch}, {device.multiprocessors} multiprocessors"))
        for m in (1, 16, 1024):
            plan, reason = plans.plan(Problem(m, *SHAPES[0], block_size=128, dtype="float16"), device)
            tile = f"{plan.tile.rows}x{plan.tile.columns}x{plan.tile.depth}"
            rows.append(
                (
                    f"{place}, M={m}",
                    f"triton-{plan.algorithm}, tile {tile}, split_k {plan.split_k} ({reason})",
                )
            )
    return rows


def _no_gpu() -> str | None:
    if missing := devices.missing_packages():
        return missing
    if devices.interpreting():
        return devices.ONLY_BY_NAME
    if not devices.gpu_names():
        return devices.NO_GPU
    return None if _gpus() else devices.TOO_OLD


def _gpus() -> dict[Device, str]:
    """The first GPU of each kind that the kernels support."""
    first: dict[Device, str] = {}
    for place in devices.gpu_names():
        if not (device := devices.gpu(place)).too_old:
            first.setdefault(device, place)
    return first
