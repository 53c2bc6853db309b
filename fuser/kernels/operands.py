"""The checks on MatMulNBits' operands that every backend shares.

They look only at shapes, types and devices, so numpy arrays and torch tensors pass through alike,
and torch is never imported.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser.errors import FuserError
from fuser.kernels.tiled import check_format, checked_codebook

REAL_TYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Operands:
    """A checked weight. Its arrays are numpy's on the CPU, and torch's on any other device."""

    b: Any  # uint8 [n, blocks, block_size * bits / 8]
    scales: Any  # [n, blocks]
    zero_points: Any  # None, uint8 [n, ceil(blocks * bits / 8)], or real [n, blocks]
    bias: Any  # None or [n]
    n: int
    k: int
    bits: int
    block_size: int
    zero_point: str  # "none", "packed" or "float"
    device: str  # "cpu", "cuda:0", ...
    codebook: tuple[float, ...] | None = None


def type_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def device_of(array: Any) -> str:
    return str(getattr(array, "device", "cpu"))


def as_array(name: str, value: Any) -> Any:
    """Leave an accelerator's tensor as it is, and view anything else as a numpy array."""
    if isinstance(value, np.ndarray) or device_of(value) != "cpu":
        return value
    try:
        return np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise FuserError(f"{name} cannot be read as an array: {error}") from error


def check_operands(
    b: Any,
    scales: Any,
    zero_points: Any,
    bias: Any,
    *,
    k: int,
    bits: int,
    block_size: int,
    codebook: Any = None,
) -> Operands:
    """Check one weight's operands against each other, and give flat scales and zero points their rows."""
    check_format(k, bits, block_size)
    k, bits, block_size = int(k), int(bits), int(block_size)
    blocks, block_bytes = -(-k // block_size), block_size * bits // 8
    b = as_array("b", b)
    if type_name(b) != "uint8":
        raise FuserError(f"b must be uint8, got {type_name(b)}")
    if tuple(b.shape[1:]) != (blocks, block_bytes):
        raise FuserError(
            f"b must have shape [N, {blocks}, {block_bytes}] for K={k}, {bits} bits and blocks of "
            f"{block_size}, got {list(b.shape)}"
        )
    n, device = b.shape[0], device_of(b)

    def checked(name: str, array: Any, types: tuple[str, ...], *shape: int) -> Any:
        array = as_array(name, array)
        if type_name(array) not in types:
            raise FuserError(f"{name} must be {' or '.join(types)}, got {type_name(array)}")
        if tuple(array.shape) not in (shape, (math.prod(shape),)):
            raise FuserError(f"{name} must have shape {list(shape)}, got {list(array.shape)}")
        if device_of(array) != device:
            raise FuserError(f"{name} is on {device_of(array)}, but b is on {device}")
        return array.reshape(shape)

    scales = checked("scales", scales, REAL_TYPES, n, blocks)
    zero_point = "none"
    if zero_points is not None:
        zero_points = as_array("zero_points", zero_points)
        zero_point = "packed" if type_name(zero_points) == "uint8" else "float"
        width = -(-blocks * bits // 8) if zero_point == "packed" else blocks
        zero_points = checked("zero_points", zero_points, ("uint8", *REAL_TYPES), n, width)
    if bias is not None:
        bias = checked("bias", bias, REAL_TYPES, n)
    if codebook is not None:
        if device != "cpu":
            raise FuserError(f"only the CPU kernels take a codebook, and b is on {device}")
        codebook = checked_codebook(codebook, bits, zero_point)
    return Operands(b, scales, zero_points, bias, n, k, bits, block_size, zero_point, device, codebook)


def check_activations(a: Any, *, k: int | None = None, device: str | None = None) -> Any:
    """Check activations [..., K], against a weight's depth and device where those are given."""
    a = as_array("a", a)
    if not a.shape:
        raise FuserError("a must have at least one axis")
    if k is not None and a.shape[-1] != k:
        raise FuserError(f"the last axis of a must be K={k}, got shape {list(a.shape)}")
    if device is not None and device_of(a) != device:
        raise FuserError(f"a is on {device_of(a)}, but the weight is on {device}")
    return a
