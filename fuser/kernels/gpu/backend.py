"""The Triton kernels as a backend of the dispatch table."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fuser.errors import FuserError
from fuser.kernels.gpu import devices, plans, tiles
from fuser.kernels.operands import Operands
from fuser.kernels.variants import Choice, Problem, Variant

if TYPE_CHECKING:
    from fuser.kernels.gpu.layout import DeviceWeight

# Offsets within a tile are 32-bit.
MAX_SIDE = 2**22
_INTERPRETED = "cuda:interpreted"
# The interpreter would multiply the bit patterns of bfloat16 as integers.
INTERPRETER_TYPES = ("float32", "float16")


def obstacle() -> str | None:
    """Why no Triton kernel can run here, if so."""
    if missing := devices.missing_packages():
        return missing
    if devices.interpreting():
        return None
    return None if devices.gpu_names() else devices.NO_GPU


def unavailable(variant: Variant) -> str | None:
    return obstacle()


def as_named(problem: Problem, backend: str) -> Problem:
    """The problem of a caller who asked for Triton. Only they get the interpreter, which takes any array."""
    if reason := obstacle():
        raise FuserError(f"backend {backend!r} cannot run: {reason}")
    return replace(problem, device=_INTERPRETED) if devices.interpreting() else problem


def pick(problem: Problem, variants: list[Variant], split_k: int | None) -> Choice:
    device = devices.runner_of(problem.device)
    # Atomic adds round differently on every run, so they are taken only by name: `plan` never offers them.
    named = variants[0].algorithm if len(variants) == 1 else None
    if refusal := _refusal(problem, device, named):
        raise FuserError(f"backend {variants[0].name if named else 'triton'!r} cannot run: {refusal}")
    plan, reason = plans.plan(problem, device, named)
    variant = next(variant for variant in variants if variant.algorithm == plan.algorithm)
    return Choice(variant, min(int(split_k or plan.split_k), tiles.MAX_SPLITS), reason)


def pack(operands: Operands) -> "Product":
    from fuser.kernels.gpu import layout

    b, scales = as_tensor(operands.b), as_tensor(operands.scales)
    zero_points, bias = (None if x is None else as_tensor(x) for x in (operands.zero_points, operands.bias))
    return Product(
        layout.pack(
            b, scales, zero_points, bias, k=operands.k, bits=operands.bits, block_size=operands.block_size
        )
    )


@dataclass(frozen=True)
class Product:
    weight: "DeviceWeight"

    def __call__(self, a: Any, problem: Problem, choice: Choice) -> Any:
        from fuser.kernels.gpu.launching import multiply

        device = devices.runner_of(problem.device)
        plan, _ = plans.plan(problem, device, choice.variant.algorithm)
        result = multiply(as_tensor(a), self.weight, replace(plan, split_k=choice.split_k), device)
        return _as_numpy(result, a.dtype) if isinstance(a, np.ndarray) else result


def as_tensor(array: Any) -> Any:
    """A tensor as it is, or a copy of a numpy array, whose bfloat16 torch does not know."""
    import torch

    if not isinstance(array, np.ndarray):
        return array.detach()
    raw = np.array(array, order="C").view(f"i{array.itemsize}")
    return torch.from_numpy(raw).view(getattr(torch, str(array.dtype)))


def _as_numpy(tensor: Any, dtype: np.dtype[Any]) -> Any:
    import torch

    return tensor.view(torch.uint8).numpy().view(dtype)


def _refusal(problem: Problem, device: devices.Device, algorithm: str | None) -> str | None:
    if device is devices.INTERPRETER:
        if problem.device != _INTERPRETED:
            return devices.ONLY_BY_NAME
        if problem.dtype not in INTERPRETER_TYPES:
            return f"Triton's interpreter does not compute in {problem.dtype}"
    elif device.too_old:
        return f"{devices.TOO_OLD}, and {device.name} is {device.arch}"
    if max(problem.n, problem.k) > MAX_SIDE:
        return f"N and K may be at most {MAX_SIDE}, got {problem.n} and {problem.k}"
    if algorithm == "atomic" and not device.adds_atomically(problem.dtype):
        return f"{device.name} ({device.arch}) has no atomic add for {problem.dtype}"
    return None
