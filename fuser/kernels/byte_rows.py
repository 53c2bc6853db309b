"""The rows of an int8 cache in numpy: a head's codes, and then their scale as a little-endian bfloat16."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

SCALE_BYTES = 2
SIZE_STEP = 4
"""A head's size is a multiple of this."""
LARGEST_CODE, LEAST_SCALE = 127, 2.0**-100


def spreading(size: int) -> NDArray[np.float32]:
    """The orthonormal Hadamard matrix, in the longest blocks that divide `size`. It is its own inverse.

    A row is multiplied by it before it is rounded, so that no outlying feature sets the scale.
    """
    block = np.ones((1, 1))
    while size % (2 * len(block)) == 0 and len(block) < size:
        block = np.block([[block, block], [block, -block]])
    return np.kron(np.eye(size // len(block)), block / np.sqrt(len(block))).astype(np.float32)


@np.errstate(all="ignore")
def encode(rows: NDArray[Any]) -> NDArray[np.int8]:
    """The scale is rounded up. A row that is not finite gets an infinite one, and comes back as NaN."""
    spread = rows.astype(np.float32) @ spreading(rows.shape[-1])
    peak = np.abs(spread).max(-1, keepdims=True)
    least = np.where(np.isnan(peak), np.inf, np.maximum(peak / LARGEST_CODE, LEAST_SCALE)).astype(np.float32)
    bits = (least.view(np.uint32) + 0xFFFF) >> 16
    codes = np.nan_to_num(np.rint(spread / (bits << 16).view(np.float32)))
    return np.concatenate([codes.astype(np.int8), bits.astype("<u2").view(np.int8)], -1)


@np.errstate(all="ignore")
def decode(rows: NDArray[np.int8]) -> NDArray[np.float32]:
    codes, bits = rows[..., :-SCALE_BYTES], rows[..., -SCALE_BYTES:].copy().view("<u2")
    return np.asarray((codes * (bits.astype(np.uint32) << 16).view(np.float32)) @ spreading(codes.shape[-1]))


def retyped(rows: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """Keys or values as a cache of that type holds them."""
    if rows.dtype == dtype:
        return rows
    return (
        encode(rows) if dtype == np.int8 else (decode(rows) if rows.dtype == np.int8 else rows).astype(dtype)
    )
