"""What the choice of a kernel needs to know about a GPU. Nothing is asked of it before the first use."""

import functools
import re
from dataclasses import dataclass
from importlib.util import find_spec

NO_GPU = "torch finds no CUDA or ROCm GPU"
TOO_OLD = "the kernels need compute capability 8.0 or later, or AMD's CDNA, RDNA 3 or later"
ONLY_BY_NAME = 'TRITON_INTERPRET is set, and the interpreter runs only with backend="triton"'


@dataclass(frozen=True)
class Device:
    name: str
    arch: str  # "sm_80", "gfx942", ... or "interpreter"
    multiprocessors: int
    shared_bytes: int  # the most that one program may use

    @property
    def nvidia(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def too_old(self) -> bool:
        if self.nvidia:
            return int(self.arch.removeprefix("sm_")) < 80
        # Triton cannot compile for RDNA 1 and 2 (gfx10xx), nor for GCN but its last chip.
        old = re.fullmatch(r"gfx([6-9]|10)\w\w", self.arch)
        return old is not None and self.arch not in ("gfx906", "gfx908", "gfx90a", "gfx942", "gfx950")

    def adds_atomically(self, dtype: str) -> bool:
        """Whether an instruction adds `dtype` to memory. Without one, Triton retries a compare-and-swap."""
        if self.nvidia:
            return dtype != "bfloat16" or int(self.arch.removeprefix("sm_")) >= 90
        if self.arch in ("gfx942", "gfx950") or self.arch.startswith("gfx12"):
            return True
        return dtype == "float32" or (dtype == "float16" and self.arch in ("gfx90a", INTERPRETER.arch))


# It runs programs one by one, so one multiprocessor keeps it from splitting K unasked.
INTERPRETER = Device("Triton's interpreter", "interpreter", 1, 99 * 1024)


@functools.cache
def missing_packages() -> str | None:
    missing = [name for name in ("torch", "triton") if find_spec(name) is None]
    if not missing:
        return None
    verb = "is" if len(missing) == 1 else "are"
    return f"{' and '.join(missing)} {verb} not installed: they come with the extra onnx-fuser[triton]"


def interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def gpu_names() -> list[str]:
    """Torch's names for the GPUs here. It calls AMD's "cuda" too."""
    import torch

    return [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]


def runner_of(name: str) -> Device:
    """What runs the kernels for tensors on the torch device `name`."""
    return INTERPRETER if interpreting() else gpu(name)


@functools.cache
def gpu(name: str) -> Device:
    import torch

    properties = torch.cuda.get_device_properties(name)
    if torch.version.hip:
        arch, shared = properties.gcnArchName.partition(":")[0], properties.shared_memory_per_block
    else:
        arch, shared = f"sm_{properties.major}{properties.minor}", properties.shared_memory_per_block_optin
    return Device(properties.name, arch, properties.multi_processor_count, shared)
