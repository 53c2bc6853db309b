"""Find the fastest plan for a shape by running the candidates."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from triton.runtime.errors import OutOfResources

from fuser.errors import FuserError
from fuser.kernels.gpu import layout, tiles, timing
from fuser.kernels.gpu.devices import Device
from fuser.kernels.gpu.launching import multiply
from fuser.kernels.gpu.layout import DeviceWeight
from fuser.kernels.gpu.plans import Measured, Plan

BLOCK_SIZE = 128
# Rounding weights and results to float16 gives about 4e-4; a wrong kernel gives about 1.
TOLERANCE = 2e-3


def contenders(m: int, n: int, k: int, device: Device) -> Iterator[Plan]:
    """The shipped algorithm and its neighbour near a crossover, each tile, and splits around the shipped."""
    reach = {"gemv": m <= 2, "splitk": m <= 2 * tiles.FEW_ROWS, "gemm": m >= tiles.FEW_ROWS}
    for algorithm in (name for name, within in reach.items() if within):
        for tile in tiles.candidates(algorithm, m, device):
            split = tiles.default_split(algorithm, tile, m, n, k, device)
            for split_k in sorted({1, max(split // 2, 1), split, min(split * 2, tile.steps(k))}):
                yield Plan(algorithm, tile, split_k)


def measure(n: int, k: int, rows: Sequence[int], place: str, device: Device) -> Iterator[Measured]:
    """The winner for each number of rows, on the torch device `place`."""
    generator = torch.Generator(place).manual_seed(0)
    weight, dense = _random_weight(n, k, generator)
    weights = [
        replace(weight, words=weight.words.clone(), scales=weight.scales.clone())
        for _ in range(timing.copies_to_rotate(weight.nbytes))
    ]
    for m in rows:
        a = torch.randn((m, k), generator=generator, device=place).half()
        expected = a.float() @ dense.T
        times = {}
        for plan in contenders(m, n, k, device):
            product = partial(multiply, a, plan=plan, device=device)
            with contextlib.suppress(OutOfResources), torch.cuda.device_of(a):
                error = float((product(weight).float() - expected).norm() / expected.norm())
                if not error < TOLERANCE:
                    raise FuserError(
                        f"{plan} is wrong on {device.name} at M={m}, N={n}, K={k}: error {error:.2g}"
                    )
                times[plan] = timing.seconds(product, weights)
        if not times:
            raise FuserError(f"no Triton kernel for M={m} fits {device.name}")
        yield Measured(m, n, k, min(times, key=times.__getitem__))


def _random_weight(n: int, k: int, generator: torch.Generator) -> tuple[DeviceWeight, torch.Tensor]:
    source = {"generator": generator, "device": generator.device}
    codes = torch.randint(16, (n, k // BLOCK_SIZE, BLOCK_SIZE), dtype=torch.uint8, **source)
    scales = (torch.rand((n, k // BLOCK_SIZE), **source) / 100 + 0.001).half()
    b = codes[..., ::2] | codes[..., 1::2] << 4
    dense = (codes.float() - 8) * scales[..., None]
    return layout.pack(b, scales, None, None, k=k, bits=4, block_size=BLOCK_SIZE), dense.flatten(1)
