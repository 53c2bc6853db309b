"""MatMulNBits in numpy: the readable definition, and the backend where nothing else can run."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser.formats import unpack_bits
from fuser.kernels.operands import Operands
from fuser.kernels.variants import Choice, Packed, Problem, Variant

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


def unavailable(variant: Variant) -> None:
    return None


def pick(problem: Problem, variants: list[Variant], split_k: int | None) -> Choice:
    return Choice(variants[0], 1, "the numpy reference")


def pack(operands: Operands) -> Packed:
    b, scales, n, k = operands.b.copy(), operands.scales.copy(), operands.n, operands.k
    zero_points, bias = (None if x is None else x.copy() for x in (operands.zero_points, operands.bias))
    weights_of = partial(
        dequantize, k=k, bits=operands.bits, block_size=operands.block_size, codebook=operands.codebook
    )
    width = max(16, PANEL_WEIGHTS // k)

    @np.errstate(all="ignore")  # NaN and Inf are passed on, as by the other backends
    def multiply(a: NDArray[Any], problem: Problem, choice: Choice) -> NDArray[Any]:
        """Give `a @ dequantize(...).T + bias` in a's type, from float32 a panel of columns at a time."""
        rows, result = a.astype(np.float32, copy=False), np.empty((len(a), n), np.float32)
        for start in range(0, n, width):
            panel = slice(start, start + width)
            zeros = None if zero_points is None else zero_points[panel]
            result[:, panel] = rows @ weights_of(b[panel], scales[panel], zeros).T
        if bias is not None:
            result += bias
        return result.astype(a.dtype, copy=False)

    return multiply
