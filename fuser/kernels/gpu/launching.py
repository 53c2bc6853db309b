"""From a plan to kernel launches. They are made as data first, so the same ones compile without a GPU."""

from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from fuser.kernels.gpu import tiles
from fuser.kernels.gpu.devices import Device
from fuser.kernels.gpu.gemm import gemm
from fuser.kernels.gpu.gemv import gemv
from fuser.kernels.gpu.layout import DeviceWeight
from fuser.kernels.gpu.plans import Plan
from fuser.kernels.gpu.splitting import add_planes
from fuser.kernels.operands import type_name

_SUMS_PER_PROGRAM = 512


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    options: dict[str, Any]


def multiply(a: torch.Tensor, weight: DeviceWeight, plan: Plan, device: Device) -> torch.Tensor:
    """Multiply activations [m, k] on the current stream of their GPU, without waiting for it."""
    with torch.cuda.device_of(a):
        result, steps = launches(a, weight, plan, device)
        for step in steps:
            step.kernel[step.grid](**step.arguments, **step.options)
    return result


def launches(
    a: torch.Tensor, weight: DeviceWeight, plan: Plan, device: Device
) -> tuple[torch.Tensor, list[Launch]]:
    """The result, not yet filled, and the launches that fill it."""
    a = _aligned(a)
    (m, k), n = a.shape, weight.n
    working = _working_type(a.dtype, weight, device)
    tile = tiles.fit(
        plan.tile,
        device,
        n=n,
        bits=weight.bits,
        block_size=weight.block_size,
        dtype=type_name(a),
        wide=working == "float32",
    )
    splits = min(plan.split_k, tile.steps(k), tiles.MAX_SPLITS)
    atomic = plan.algorithm == "atomic" and splits > 1
    result = a.new_zeros((m, n)) if atomic else a.new_empty((m, n))
    planes = result if atomic or splits == 1 else a.new_empty((splits, m, n), dtype=torch.float32)

    arguments = {
        "a": a,
        "words": weight.words,
        "scales": weight.scales,
        "zeros": weight.zeros,
        "bias": weight.bias,
        "out": planes,
        "m": m,
        "n": n,
        "k": k,
        "padded_n": weight.padded_n,
        "BITS": weight.bits,
        "BLOCK_SIZE": weight.block_size,
        "WHOLE_ZEROS": weight.whole_zeros,
        "BLOCK_N": tile.columns,
        "BLOCK_K": tile.depth,
        "EVEN_K": k % tile.depth == 0,
        "ATOMIC": atomic,
        "PTX": device.nvidia,
    }
    if plan.algorithm == "gemv":
        kernel = gemv
        arguments["STAGES"] = tile.stages
    else:
        kernel = gemm
        arguments["BLOCK_M"] = tile.rows
        arguments["WORKING_TYPE"] = getattr(tl, working)
        arguments["PRECISION"] = _float32_precision(device) if a.dtype == torch.float32 else None
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
    steps = [Launch(kernel, (tile.programs(m, n), splits), arguments, options)]
    if planes is not result:
        sums = {"planes": planes, "out": result, "size": m * n, "SPLITS": splits, "BLOCK": _SUMS_PER_PROGRAM}
        steps.append(Launch(add_planes, (-(-m * n // _SUMS_PER_PROGRAM),), sums, {"enable_fp_fusion": True}))
    return result, steps


def _aligned(a: torch.Tensor) -> torch.Tensor:
    """Rows that Triton can prove aligned. It loads others one value at a time, and spills registers.

    Zeros up to a multiple of 16 stay within the weight's last block.
    """
    if spare := -a.shape[1] % 16:
        a = torch.nn.functional.pad(a, (0, spare))
    if not a.is_contiguous() or a.data_ptr() % 16:
        a = a.clone(memory_format=torch.contiguous_format)
    return a


def _working_type(dtype: torch.dtype, weight: DeviceWeight, device: Device) -> str:
    """The type in which weights are decoded: the activations' own, where that rounds no operand."""
    fractions = None if weight.whole_zeros else weight.zeros
    same = weight.scales.dtype == dtype and (fractions is None or fractions.dtype == dtype)
    # bfloat16 has no room for 8 bits in its mantissa, and on AMD no arithmetic on pairs.
    if not same or (dtype == torch.bfloat16 and (weight.bits == 8 or not device.nvidia)):
        return "float32"
    return str(dtype).removeprefix("torch.")


def _float32_precision(device: Device) -> str:
    """Triton's default keeps 10 bits of a float32. Products of its parts keep the rest; CDNA needs none."""
    if device.nvidia:
        return "tf32x3"
    return "bf16x6" if device.arch.startswith("gfx1") else "ieee"
