"""The product on tensor cores. With a short tile of rows and a split of K, it is the split-K variant too.

It computes the transpose, weight times activations. The weight is then the left operand, which wgmma can read
from registers, and a few rows fill the instruction's short side of 8 instead of its long side of 16 or 64.
"""

import triton
import triton.language as tl

from fuser.kernels.gpu.decode import centre, load_blocks, load_words, spread
from fuser.kernels.gpu.splitting import share_of_steps, store_sums


@triton.jit
def _tile(m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Walk a band of rows across all columns, so that the band's activations stay in the cache."""
    BAND: tl.constexpr = 1024 // BLOCK_M
    per_band = BAND * tl.cdiv(n, BLOCK_N)
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = min(tl.cdiv(m, BLOCK_M) - band * BAND, BAND)
    return (band * BAND + place % height) * BLOCK_M, place // height * BLOCK_N


@triton.jit(do_not_specialize=["m"])
def gemm(
    a,
    words,
    scales,
    zeros,
    bias,
    out,
    m,
    n,
    k,
    padded_n,
    BITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WHOLE_ZEROS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    WORKING_TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    ATOMIC: tl.constexpr,
    PTX: tl.constexpr,
):
    first_row, first_column = _tile(m, n, BLOCK_M, BLOCK_N)
    rows = tl.arange(0, BLOCK_M)[None, :]
    ks = tl.arange(0, BLOCK_K)[:, None]
    a += first_row.to(tl.int64) * k

    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    first_step, end_step = share_of_steps(k, BLOCK_K)
    for step in range(first_step, end_step):
        first_k = step * BLOCK_K
        real = rows < m - first_row
        if not EVEN_K:
            real &= ks < k - first_k
        x = tl.load(a + first_k + (rows * k + ks), mask=real, other=0.0)
        packed = load_words(words, first_column, first_k, padded_n, None, BITS, BLOCK_N, BLOCK_K)
        scale = load_blocks(scales, first_column, first_k, padded_n, None, BLOCK_SIZE, BLOCK_N, BLOCK_K)
        zero = None
        if zeros is not None:
            zero = load_blocks(zeros, first_column, first_k, padded_n, None, BLOCK_SIZE, BLOCK_N, BLOCK_K)
        weight = centre(packed, zero, WHOLE_ZEROS, BITS, WORKING_TYPE, PTX)
        weight *= spread(scale.to(WORKING_TYPE), BLOCK_K)
        sums = tl.dot(weight.to(x.dtype), x, sums, input_precision=PRECISION)

    columns = first_column + tl.arange(0, BLOCK_N)[:, None]
    store_sums(sums, out, bias, first_row + rows, columns, m, n, ATOMIC)
