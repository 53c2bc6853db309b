"""TiledStackMatMul, on a weight that is already dequantized."""

import numpy as np

from fuser.kernels.layers.rowwise import Array


@np.errstate(all="ignore")
def stack_matmul(a: Array, weight: Array, indices: Array, *, matrices: int) -> Array:
    """`weight` is [matrices * n, k]. Only the result is rounded to the type of `a`."""
    stack = weight.reshape(matrices, -1, weight.shape[1]).swapaxes(1, 2)
    return np.asarray(a.astype(np.float32) @ stack[indices]).astype(a.dtype)
