"""Compile launches for GPUs that are not here, and say what is in the machine code.

Triton decides at import whether it compiles or interprets, so the tests run this in a process of its own:

    python -m tests.gpu.compiling [ARCH ...]      one line per shipped kernel
"""

import collections
import itertools
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from fuser.kernels.gpu import tiles
from fuser.kernels.gpu.devices import Device
from fuser.kernels.gpu.plans import Plan

DEVICES = {
    # Every sm_8x runs sm_80's tiles, and most of them have 99 KiB.
    "sm_80": Device("Ampere or Ada", "sm_80", 108, 99 * 1024),
    "sm_90": Device("Hopper", "sm_90", 132, 227 * 1024),
    "gfx942": Device("CDNA 3", "gfx942", 304, 64 * 1024),
    "gfx1201": Device("RDNA 4", "gfx1201", 32, 64 * 1024),
}


@dataclass(frozen=True)
class Build:
    arch: str
    algorithm: str
    m: int
    dtype: str = "float16"
    bits: int = 4
    block_size: int = 128
    zero_point: str = "none"
    scale_type: str | None = None
    candidate: int = 0
    split_k: int = 1
    n: int = 4096
    k: int = 4096

    def __str__(self):
        plain = asdict(Build(self.arch, self.algorithm, self.m))
        changed = [f"{name}={value}" for name, value in asdict(self).items() if value != plain[name]]
        return "-".join([self.arch, self.algorithm, f"m={self.m}", *changed])


def distinct_tiles(arch, count):
    """A build for each different tile among the first `count` candidates of every bucket of rows."""
    found = {}
    for m in (2**power for power in range(11)):
        algorithm = tiles.default_algorithm(m)
        for index, tile in enumerate(tiles.candidates(algorithm, m, DEVICES[arch])[:count]):
            found.setdefault(tile, Build(arch, algorithm, m, candidate=index))
    return list(found.values())


def shipped(arch):
    """Each shipped tile in the plain format, and the three extremes in the formats that strain them."""
    formats = [
        {"block_size": 32, "zero_point": "packed", "k": 4099, "n": 4099},
        {"dtype": "bfloat16", "zero_point": "packed"},
        {"dtype": "float32", "block_size": 32, "zero_point": "packed"},
        {"bits": 2, "block_size": 16, "zero_point": "float"},
        {"bits": 8, "block_size": 32, "zero_point": "packed"},
        {"scale_type": "float32"},
    ]
    extremes = [Build(arch, tiles.default_algorithm(m), m) for m in (1, 32, 1024)]
    if arch != "sm_80":
        del extremes[0]  # the GEMV has no code of its own for other GPUs
    if not DEVICES[arch].nvidia:
        formats = formats[:3]
    return distinct_tiles(arch, 1) + [replace(b, **f) for b, f in itertools.product(extremes, formats)]


def compile_build(build):
    """The facts of each kernel that `build` launches."""
    import torch

    from fuser.kernels.gpu.launching import launches
    from fuser.kernels.gpu.layout import DeviceWeight

    def empty(dtype, *shape):
        return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")

    device, padded_n = DEVICES[build.arch], build.n + -build.n % 256
    scales = empty(build.scale_type or build.dtype, 1, padded_n)
    whole = empty("bfloat16" if build.dtype == "bfloat16" else "float16", 1, padded_n)
    weight = DeviceWeight(
        words=empty("int32", 1, padded_n, 8),
        scales=scales,
        zeros={"none": None, "packed": whole, "float": scales}[build.zero_point],
        bias=empty("float32", build.n),
        whole_zeros=build.zero_point == "packed",
        n=build.n,
        k=build.k,
        bits=build.bits,
        block_size=build.block_size,
    )
    tile = tiles.candidates(build.algorithm, build.m, device)[build.candidate]
    plan = Plan(build.algorithm, tile, build.split_k)
    _, steps = launches(empty(build.dtype, build.m, build.k), weight, plan, device)
    return [_facts(_compile(step, device), step, device) for step in steps]


class AbsentDriver:
    """Names a GPUTarget, so that a launch is specialised and handed to triton.compile as on that GPU."""

    def __init__(self, device):
        self.device = device

    def get_current_device(self):
        return self.device.arch

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        arch = self.device.arch
        if self.device.nvidia:
            return GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
        return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


def _compile(launch, device):
    import triton

    triton.runtime.driver.set_active(AbsentDriver(device))
    return launch.kernel.warmup(grid=launch.grid, **launch.arguments, **launch.options)


def _facts(compiled, launch, device):
    ir = compiled.asm["ttgir"]
    stores = re.findall(r"tt\.store|tt\.atomic_rmw", compiled.asm["ttir"])
    facts = {"shared": compiled.metadata.shared, "stores": len(stores)}
    if not device.nvidia:
        text = compiled.asm["amdgcn"]
        return facts | {
            "registers": int(re.search(r"\.vgpr_count:\s+(\d+)", text)[1]),
            "stack": int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", text)[1]),
            "all": collections.Counter(re.findall(r"^\s+((?:v|ds|global|buffer)_\w+)", text, re.M)),
        }
    usage, sass = _cuobjdump(compiled.asm["cubin"], "-res-usage"), _cuobjdump(compiled.asm["cubin"], "-sass")
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w\s+)?([A-Z][\w.]*)([^;]*);", sass)
    jumps = [
        (int(re.search("0x[0-9a-f]+", to)[0], 16), int(at, 16)) for at, op, to in code if op[:3] == "BRA"
    ]
    first, last = max(jumps, key=lambda jump: jump[1] - jump[0], default=(0, 0))
    arguments = launch.arguments
    threads = 32 * compiled.metadata.num_warps
    return facts | {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "all": collections.Counter(op for _, op, _ in code),
        "loop": collections.Counter(op for at, op, _ in code if first <= int(at, 16) <= last),
        "weights_per_thread": arguments.get("BLOCK_N", 0) * arguments.get("BLOCK_K", 0) // threads,
        "weight_load_bytes": _weight_load_bytes(ir, arguments) if "words" in arguments else [],
    }


def _weight_load_bytes(ir, arguments):
    """The bytes per thread and instruction of each load of `words`, which is known by its shape."""
    shape = f"{arguments['BLOCK_K'] * arguments['BITS'] // 256}x{arguments['BLOCK_N'] * 8}"
    loads = [line for line in ir.splitlines() if re.search(r"tt\.load|async_copy_global", line)]
    layouts = re.findall(rf"tensor<{shape}x!tt\.ptr<i32>, (#\w+)>", "\n".join(loads))
    runs = [re.search(rf"^{name} = .*sizePerThread = \[\d+, (\d+)\]", ir, re.M) for name in layouts]
    return [4 * int(run[1]) if run else 0 for run in runs]


def _cuobjdump(cubin, flag):
    import triton

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, flag, path]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def serve():
    """Answer each build on standard input with a line of JSON."""
    for line in sys.stdin:
        try:
            answer = compile_build(Build(**json.loads(line)))
        except Exception as error:  # the test that asked reports it
            answer = f"{type(error).__name__}: {error}"
        print(json.dumps(answer), flush=True)


def describe(build):
    facts = compile_build(build)[0]
    counts = collections.Counter()
    for op, count in facts.get("loop", facts["all"]).items():
        counts[op.partition(".")[0]] += count
    common = " ".join(f"{op}:{count}" for op, count in counts.most_common(7))
    usage = " ".join(f"{name}={facts[name]}" for name in ("registers", "stack", "shared"))
    print(f"{build}  {usage} instructions={counts.total()}  {common}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve()
    else:
        for arch in sys.argv[1:] or DEVICES:
            for build in shipped(arch):
                describe(build)
