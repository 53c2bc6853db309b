"""MatMulNBits in numpy: the readable definition, and the backend where nothing else can run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser.bitpack import unpack_bits

# Weights in one panel: a megabyte of float32, so the whole weight never exists in float.
PANEL_WEIGHTS = 2**18


def dequantize(
    b: NDArray[np.uint8],
    scales: NDArray[Any],
    zero_points: NDArray[Any] | None = None,
    *,
    k: int,
    bits: int,
    block_size: int,
    codebook: Sequence[float] | None = None,
) -> NDArray[np.float32]:
    """Give `(codes - zero) * scale` as float32 [n, k]. Without zero points, zero is 2**(bits - 1).

    With a codebook it is `codebook[codes] * scale`.
    """
    n, blocks = len(b), -(-k // block_size)
    codes = unpack_bits(b, bits).reshape(n, blocks, block_size)
    weight = codes.astype(np.float32)
    if codebook is not None:
        weight = np.array(codebook, np.float32)[codes]
    elif zero_points is None:
        weight -= 2 ** (bits - 1)
    elif zero_points.dtype == np.uint8:
        rows = zero_points.reshape(n, -(-blocks * bits // 8))
        weight -= unpack_bits(rows, bits)[:, :blocks, None]
    else:
        weight -= zero_points.astype(np.float32).reshape(n, blocks, 1)
    weight *= scales.astype(np.float32).reshape(n, blocks, 1)
    return weight.reshape(n, blocks * block_size)[:, :k]


def matmul(
    a: NDArray[Any],
    b: NDArray[np.uint8],
    scales: NDArray[Any],
    zero_points: NDArray[Any] | None,
    bias: NDArray[Any] | None,
    *,
    bits: int,
    block_size: int,
    codebook: Sequence[float] | None = None,
) -> NDArray[Any]:
    """Give `a @ dequantize(...).T + bias` in a's type, computed in float32 a panel of columns at a time.

    `a` is [m, k]; the scales and zero points have one row per column.
    """
    (m, k), n = a.shape, len(b)
    rows = a.astype(np.float32, copy=False)
    result = np.empty((m, n), np.float32)
    width = max(16, PANEL_WEIGHTS // k)
    with np.errstate(all="ignore"):  # NaN and Inf are passed on, as by the other backends
        for start in range(0, n, width):
            panel = slice(start, start + width)
            zeros = None if zero_points is None else zero_points[panel]
            weight = dequantize(
                b[panel], scales[panel], zeros, k=k, bits=bits, block_size=block_size, codebook=codebook
            )
            result[:, panel] = rows @ weight.T
        if bias is not None:
            result += bias
        return result.astype(a.dtype, copy=False)
