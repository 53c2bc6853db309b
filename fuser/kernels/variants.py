"""The table of kernel variants, and what a backend must offer to join it."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol, cast

from fuser.formats import ACCURACIES, BITS
from fuser.kernels.operands import Operands

INSTRUCTION_SETS = ("avx512vnni", "avxvnni", "avx2", "neon", "portable")
ALGORITHMS = ("stream", "panel")
CPU_TYPES = ("float32", "float16")
"""The native library numbers the algorithms and the element types in this order."""


@dataclass(frozen=True)
class Problem:
    """One product: all that the choice of a kernel may depend on."""

    m: int
    n: int
    k: int
    bits: int = 4
    block_size: int = 32
    zero_point: str = "none"
    dtype: str = "float32"  # of the activations and the result
    accuracy: str = "exact"
    device: str = "cpu"


@dataclass(frozen=True)
class Variant:
    """One kernel. All take every block size and kind of zero point."""

    backend: str
    family: str  # the instruction set of a native kernel; else the backend
    algorithm: str
    device: str  # "cpu" or "cuda"
    accuracies: tuple[str, ...]
    dtypes: tuple[str, ...]
    splits_k: bool

    @property
    def name(self) -> str:
        return f"{self.family}-{self.algorithm}"

    def cannot_hold(self, problem: Problem, split_k: int | None) -> str | None:
        """Why this kernel cannot compute `problem` on any machine, if so."""
        if problem.device.partition(":")[0] != self.device:
            return f"it takes {self.device} arrays, and these are on {problem.device}"
        if self.device != "cpu" and problem.bits not in BITS:
            return f"only the CPU kernels take {problem.bits} bits"
        if problem.dtype not in self.dtypes:
            return f"it takes {' or '.join(self.dtypes)} activations, not {problem.dtype}"
        if problem.accuracy not in self.accuracies:
            return f"it has no {problem.accuracy} mode"
        if (split_k or 1) > 1 and not self.splits_k:
            return "it does not split K"
        return None


@dataclass(frozen=True)
class Choice:
    """What will run, and why."""

    variant: Variant
    split_k: int
    reason: str


class Packed(Protocol):
    """A weight in a backend's own layout. It keeps no reference that the caller could change it through."""

    def __call__(self, a: Any, problem: Problem, choice: Choice, /) -> Any:
        """Multiply checked activations [m, k], giving [m, n] of their type. Neither m nor n is 0."""


class Backend(Protocol):
    """A module that runs some of the variants."""

    def unavailable(self, variant: Variant, /) -> str | None:
        """Why `variant` cannot run on this machine, if so."""

    def pick(self, problem: Problem, variants: list[Variant], split_k: int | None, /) -> Choice:
        """The fastest of `variants`, which are this backend's and can all run `problem`."""

    def pack(self, operands: Operands, /) -> Packed: ...


# Backends in order of preference. Each module is imported only when a variant of it fits the problem.
BACKENDS = {
    "native": "fuser.kernels.native",
    "numpy": "fuser.kernels.reference",
    "triton": "fuser.kernels.gpu.backend",
}

VARIANTS = (
    *(
        Variant("native", isa, algorithm, "cpu", ACCURACIES, CPU_TYPES, splits_k=True)
        for isa in INSTRUCTION_SETS
        for algorithm in ALGORITHMS
    ),
    Variant("numpy", "numpy", "panel", "cpu", ("exact",), CPU_TYPES, splits_k=False),
    *(
        Variant("triton", "triton", algorithm, "cuda", ("exact",), (*CPU_TYPES, "bfloat16"), splits_k=True)
        for algorithm in ("atomic", "gemv", "splitk", "gemm")
    ),
)


def backend_of(variant: Variant) -> Backend:
    return cast(Backend, import_module(BACKENDS[variant.backend]))
