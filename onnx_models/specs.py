"""What each valid model is, and its seeded values."""

import zlib
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

BLOCK_SIZE = 16

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Spec:
    name: str
    batch: tuple[int, ...]
    """The activations' shape without K."""
    k: int
    n: int
    unpack: Literal["bitwise", "arithmetic", "implicit"]
    """BitwiseAnd and BitShift; Mod and Div; or a tensor of 4-bit type."""
    zero_points: bool = False
    broadcast: bool = False
    """Scales and zero points pass through Unsqueeze, Expand and Reshape."""
    signed: bool = False
    dtype: str = "float32"
    as_inputs: bool = False
    """The packed weight, scales and zero points are graph inputs."""

    @property
    def blocks(self) -> int:
        return -(-self.k // BLOCK_SIZE)


SPECS = (
    Spec("mm", (4,), 64, 24, "bitwise", zero_points=True),
    Spec("mm2", (2,), 33, 2, "bitwise", broadcast=True),
    Spec("vm", (), 40, 5, "arithmetic", zero_points=True, broadcast=True),
    Spec("bmm", (2, 3), 32, 6, "arithmetic"),
    Spec("signed", (3,), 48, 8, "implicit", zero_points=True, signed=True),
    Spec("half", (2, 3), 64, 8, "implicit", zero_points=True, dtype="float16"),
    Spec("mm_inputs", (4,), 64, 24, "bitwise", zero_points=True, as_inputs=True),
    Spec("mm2_inputs", (2,), 33, 2, "bitwise", broadcast=True, as_inputs=True),
    Spec("vm_inputs", (), 40, 5, "arithmetic", zero_points=True, broadcast=True, as_inputs=True),
    Spec("bmm_inputs", (2, 3), 32, 6, "arithmetic", dtype="float16", as_inputs=True),
    Spec("signed_inputs", (3,), 48, 8, "bitwise", zero_points=True, signed=True, as_inputs=True),
)


@dataclass(frozen=True)
class Values:
    a: NDArray[Any]
    codes: NDArray[np.int64]
    """[n, blocks, BLOCK_SIZE], from 0 to 15, or from -8 to 7 if signed. The padding is not zero."""
    scales: NDArray[Any]
    zeros: NDArray[np.int64] | None


def values(spec: Spec) -> Values:
    # numpy promises that RandomState's streams never change, and the files must not either.
    rng = np.random.RandomState(zlib.crc32(spec.name.encode()))
    low, grid = -8 if spec.signed else 0, (spec.n, spec.blocks)
    return Values(
        a=rng.uniform(-1, 1, (*spec.batch, spec.k)).astype(spec.dtype),
        codes=rng.randint(low, low + 16, (*grid, BLOCK_SIZE), dtype=np.int64),
        scales=rng.uniform(0.01, 0.2, grid).astype(spec.dtype),
        zeros=rng.randint(low, low + 16, grid, dtype=np.int64) if spec.zero_points else None,
    )


def nibbles(codes: NDArray[np.int64]) -> NDArray[np.uint8]:
    """Two codes to a byte along the last axis, the first in the low half. Negatives in two's complement."""
    even = np.pad(codes & 15, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return np.asarray(even[..., 0::2] + 16 * even[..., 1::2], np.uint8)


def operands(spec: Spec, shift: int = 0) -> Arrays:
    """The weight in MatMulNBits' layouts. Scales and zero points are flat, as MIGraphX wants them."""
    data = values(spec)
    arrays = {"b": nibbles(data.codes + shift), "scales": data.scales.reshape(-1)}
    return arrays if data.zeros is None else {**arrays, "zp": nibbles(data.zeros + shift).reshape(-1)}


def feeds(spec: Spec) -> Arrays:
    """Inputs for both forms of the model."""
    return {"a": values(spec).a, **(operands(spec) if spec.as_inputs else {})}


def expected(spec: Spec) -> NDArray[np.float64]:
    data = values(spec)
    zeros = (0 if spec.signed else 8) if data.zeros is None else data.zeros[..., None]
    weight = (data.codes - zeros) * data.scales.astype(np.float64)[..., None]
    product: NDArray[np.float64] = data.a.astype(np.float64) @ weight.reshape(spec.n, -1)[:, : spec.k].T
    return product
