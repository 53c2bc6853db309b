"""The Triton kernels on a GPU: correctness first, then Llama-2-7B's layers against torch's matmuls.

    python benchmarks/gpu_gemm.py [--tune] [--check-only] [--block-size 128] [--rows 1 16 1024] [--json FILE]

It runs from a checkout, without the native build. Exit code 1 is a wrong result, and 2 a missing GPU.
"""

import argparse
import itertools
import json
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.measuring import print_row
from fuser import kernels
from fuser.errors import CheckError, FuserError
from fuser.kernels import reference
from fuser.kernels.gpu import backend, devices, timing, tuning
from fuser.kernels.gpu.devices import Device

# Relative L2 error: a few roundings of the type, or float32 sums.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
ROUNDS = 3


@dataclass(frozen=True)
class Layer:
    """Seeded MatMulNBits operands on a device, and the float32 weight that numpy makes of them."""

    operands: tuple[Any, ...]
    form: dict[str, int]
    dense: torch.Tensor


@dataclass(frozen=True)
class Contender:
    multiply: Callable[[torch.Tensor, Any], torch.Tensor]
    weights: list[Any]
    dtype: torch.dtype


@dataclass(frozen=True)
class Result:
    m: int
    n: int
    k: int
    seconds: dict[str, float]
    spread: float  # of our time, between rounds
    bandwidth_share: float


def make_layer(
    n: int, k: int, bits: int, block_size: int, zero_point: str, dtype: torch.dtype, place: str
) -> Layer:
    rng, blocks = np.random.default_rng([n, k, bits, block_size]), -(-k // block_size)
    b = rng.integers(0, 256, (n, blocks, block_size * bits // 8), np.uint8)
    scales = torch.from_numpy(rng.uniform(0.002, 0.02, (n, blocks))).to(dtype)
    zeros = plain_zeros = None
    if zero_point == "packed":
        plain_zeros = rng.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8)
        zeros = torch.from_numpy(plain_zeros).to(place)
    elif zero_point == "float":
        zeros = torch.from_numpy(rng.uniform(0, 2**bits, (n, blocks))).to(place, dtype)
        plain_zeros = zeros.float().cpu().numpy()
    form = {"k": k, "bits": bits, "block_size": block_size}
    dense = reference.dequantize(b, scales.float().numpy(), plain_zeros, codebook=None, **form)
    return Layer(
        (torch.from_numpy(b).to(place), scales.to(place), zeros), form, torch.from_numpy(dense).to(place)
    )


def require_close(what: str, result: Any, expected: torch.Tensor, dtype: torch.dtype) -> None:
    error = float((torch.as_tensor(result).double() - expected).norm() / expected.norm())
    if not error < TOLERANCE[dtype]:
        raise CheckError(f"{what} is wrong: relative error {error:.2g}, over {TOLERANCE[dtype]}")


def check(place: str, device: Device) -> int:
    """Run every variant on ragged shapes, in each type, width and kind of zero point; count the products."""
    interpreted = device is devices.INTERPRETER
    dtypes = [dtype for dtype in TOLERANCE if not (interpreted and dtype == torch.bfloat16)]
    runs = [
        ("gemv", 1, 2),
        ("splitk", 5, 3),
        ("splitk", 23, 1),
        ("atomic", 5, 2),
        ("gemm", 70, 2),
        ("gemm", 300, 1),
    ]
    n, k, count = (20, 1064, 0) if interpreted else (300, 2344, 0)
    sizes = itertools.cycle((16, 32, 128, 512))
    formats = list(itertools.product(dtypes, (2, 4, 8), ("none", "packed", "float")))
    for dtype, bits, zero_point in formats[:: 13 if interpreted else 1]:
        layer = make_layer(n, k, bits, next(sizes), zero_point, dtype, place)
        bias = torch.randn(n, device=place).to(dtype)
        for algorithm, m, split_k in runs:
            if algorithm == "atomic" and not device.adds_atomically(str(dtype).removeprefix("torch.")):
                continue
            b, scales, zeros = layer.operands
            weight = kernels.prepare(b, scales, zeros, bias, backend=f"triton-{algorithm}", **layer.form)
            a = torch.randn(m, k, device=place).to(dtype)
            what = f"{algorithm} at M={m} with {dtype}, {layer.form}, zero points {zero_point}"
            require_close(what, weight(a, split_k=split_k), a.double() @ layer.dense.double().T + bias, dtype)
            count += 1
    return count


def contenders(layer: Layer) -> dict[str, Contender]:
    b, scales, _ = layer.operands
    copies = range(timing.copies_to_rotate(b.nbytes + scales.nbytes))
    ours = [kernels.prepare(b, scales, backend="triton", **layer.form) for _ in copies]
    dense = [layer.dense.half() for _ in range(timing.copies_to_rotate(layer.dense.nbytes // 2))]
    found = {
        "ours": Contender(lambda a, weight: weight(a), ours, torch.float16),
        "float16": Contender(torch.nn.functional.linear, dense, torch.float16),
    }
    try:
        # Torch's kernel takes bfloat16, the first code in the high nibble, and (code - 8) * scale + offset.
        codes = torch._convert_weight_to_int4pack((b << 4 | b >> 4).flatten(1), 8)
    except RuntimeError as error:
        print(f"torch's int4 matmul is left out: {str(error).splitlines()[0]}", file=sys.stderr)
        return found
    table = torch.stack([scales.T, torch.zeros_like(scales.T)], dim=-1).bfloat16().contiguous()
    found["int4"] = Contender(
        lambda a, weight: torch._weight_int4pack_mm(a, weight[0], layer.form["block_size"], weight[1]),
        [(codes.clone(), table.clone()) for _ in copies],
        torch.bfloat16,
    )
    return found


def read_bandwidth(place: str) -> float:
    """Bytes per second: the better of a sum, which only reads, and a copy, counting both directions."""
    source = torch.rand(timing.ROTATED_BYTES // 4, device=place)
    reading = source.nbytes / timing.seconds(torch.sum, [source])
    copying = 2 * source.nbytes / timing.seconds(torch.empty_like(source).copy_, [source])
    return float(max(reading, copying))


def race(
    n: int, k: int, block_size: int, rows: Sequence[int], place: str, bandwidth: float
) -> Iterator[Result]:
    layer = make_layer(n, k, 4, block_size, "none", torch.float16, place)
    field = contenders(layer)
    for m in rows:
        calls = {}
        for name, contender in field.items():
            a = torch.randn(m, k, device=place).to(contender.dtype)
            calls[name] = partial(contender.multiply, a)
            expected = a.double() @ layer.dense.double().T
            require_close(
                f"{name} at {m}x{n}x{k}", calls[name](contender.weights[0]), expected, contender.dtype
            )
        # Contenders take turns, so that a GPU that heats up slows them alike.
        rounds = [
            {name: timing.seconds(calls[name], field[name].weights) for name in field} for _ in range(ROUNDS)
        ]
        seconds = {name: statistics.median(times[name] for times in rounds) for name in field}
        ours = [times["ours"] for times in rounds]
        moved = sum(operand.nbytes for operand in layer.operands[:2]) + 2 * m * (k + n)
        spread = (max(ours) - min(ours)) / seconds["ours"]
        yield Result(m, n, k, seconds, spread, moved / seconds["ours"] / bandwidth)


def table_row(result: Result) -> list[object]:
    ours = result.seconds["ours"]
    speedups = [
        f"{result.seconds[peer] / ours:.2f}x" if peer in result.seconds else "-"
        for peer in ("float16", "int4")
    ]
    cells = [f"{result.n}x{result.k}", result.m, f"{ours * 1e6:.1f}", f"{result.spread:.0%}", *speedups]
    return [*cells, f"{result.bandwidth_share:.0%}"]


def benchmark(place: str, block_size: int, rows: Sequence[int]) -> dict[str, Any]:
    bandwidth, results = read_bandwidth(place), []
    print(f"Measured bandwidth: {bandwidth / 1e9:.0f} GB/s. 4 bits, blocks of {block_size}, float16.\n")
    print("| N x K | M | µs | spread | over float16 | over torch int4 | of bandwidth |\n" + "|---" * 7 + "|")
    for n, k in tuning.SHAPES:
        for result in race(n, k, block_size, rows, place, bandwidth):
            print_row(table_row(result))
            results.append(result)
    print()
    for label, counted, goal in (("M up to 16", range(17), 3.5), ("M = 1024", (1024,), 0.9)):
        if ratios := [r.seconds["float16"] / r.seconds["ours"] for r in results if r.m in counted]:
            print(f"{label}: {statistics.geometric_mean(ratios):.2f}x float16 (goal {goal}x)")
    return {"bandwidth": bandwidth, "block_size": block_size, "results": [asdict(r) for r in results]}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tune", action="store_true", help="tune this GPU first, as `onnx-fuser tune` does")
    parser.add_argument(
        "--check-only", action="store_true", help="time nothing; works with TRITON_INTERPRET=1"
    )
    parser.add_argument("--block-size", type=int, default=128, choices=(32, 64, 128, 256))
    parser.add_argument("--rows", type=int, nargs="+", default=tuning.ROWS, metavar="M")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the times here")
    options = parser.parse_args(arguments)
    if min(options.rows) < 1:
        parser.error("--rows must be positive")
    try:
        if reason := backend.obstacle():
            raise FuserError(reason)
        if devices.interpreting() and not options.check_only:
            raise FuserError("the interpreter is not timed: add --check-only, or unset TRITON_INTERPRET")
        place = "cpu" if devices.interpreting() else "cuda:0"
        device = devices.runner_of(place)
        torch.manual_seed(0)
        print(f"{device.name}, torch {torch.__version__}: {check(place, device)} products are correct.")
        if not options.check_only:
            if options.tune:
                tuning.tune()
            record = benchmark(place, options.block_size, options.rows)
            if options.json:
                options.json.write_text(json.dumps({"device": asdict(device), **record}, indent=2) + "\n")
    except FuserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, CheckError) else 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
