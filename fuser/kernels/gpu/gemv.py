"""One row of activations times the weight, in float32 and without matrix instructions.

A program takes a few columns and spreads its warps along K, so one launch fills the GPU. A thread sums its
own products within a block and scales that sum once; sums cross threads only after the loop.
"""

import triton
import triton.language as tl

from fuser.kernels.gpu.decode import centre, load_blocks, load_words, spread
from fuser.kernels.gpu.splitting import share_of_steps, store_sums


@triton.jit(do_not_specialize=["m"])
def gemv(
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
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    STAGES: tl.constexpr,
    ATOMIC: tl.constexpr,
    PTX: tl.constexpr,
):
    # A run of k has one scale, and lies in one 16-byte load of each of four threads.
    RUN: tl.constexpr = min(BLOCK_SIZE, 256 // BITS)
    RUNS: tl.constexpr = BLOCK_K // RUN
    row = tl.program_id(0) % m
    first_column = tl.program_id(0) // m * BLOCK_N
    a += row.to(tl.int64) * k

    sums = tl.zeros((BLOCK_N, RUNS, 4), tl.float32)
    first_step, end_step = share_of_steps(k, BLOCK_K)
    for step in tl.range(first_step, end_step, num_stages=STAGES):
        first_k = step * BLOCK_K
        ks = first_k + tl.arange(0, BLOCK_K)
        # A step here is longer than the padding of K, so the weight needs masks too.
        k_left = None if EVEN_K else k - first_k
        packed = load_words(words, first_column, first_k, padded_n, k_left, BITS, BLOCK_N, BLOCK_K)
        x = tl.load(a + ks) if EVEN_K else tl.load(a + ks, mask=ks < k, other=0.0)
        scale = load_blocks(scales, first_column, first_k, padded_n, k_left, BLOCK_SIZE, BLOCK_N, BLOCK_K)
        zero = None
        if zeros is not None:
            zero = load_blocks(zeros, first_column, first_k, padded_n, k_left, BLOCK_SIZE, BLOCK_N, BLOCK_K)
        products = centre(packed, zero, WHOLE_ZEROS, BITS, tl.float32, PTX) * x.to(tl.float32)[None, :]
        by_lane = tl.permute(tl.reshape(products, (BLOCK_N, RUNS, RUN // 8, 4, 2)), (0, 1, 3, 2, 4))
        per_run = tl.sum(tl.reshape(by_lane, (BLOCK_N, RUNS, 4, RUN // 4)), axis=3)
        sums += per_run * spread(scale.to(tl.float32), RUNS)[:, :, None]

    columns = first_column + tl.arange(0, BLOCK_N)
    rows = tl.full((BLOCK_N,), row, tl.int32)
    store_sums(tl.sum(tl.sum(sums, axis=2), axis=1), out, bias, rows, columns, m, n, ATOMIC)
