"""Split-K: which steps along K a program takes, and how the programs' sums come together."""

import triton
import triton.language as tl


@triton.jit
def share_of_steps(k, BLOCK_K: tl.constexpr):
    """This program's steps along K. The shares differ by one step at most; the last step may be partial."""
    steps = tl.cast(tl.cdiv(k, BLOCK_K), tl.int64)
    split, splits = tl.program_id(1), tl.num_programs(1)
    return (steps * split // splits).to(tl.int32), (steps * (split + 1) // splits).to(tl.int32)


@triton.jit
def store_sums(sums, out, bias, rows, columns, m, n, ATOMIC: tl.constexpr):
    """Write this split's sums to its own plane of `out`, or add them to the one plane that all share."""
    split = tl.program_id(1)
    if bias is not None:
        sums += tl.load(bias + columns, mask=columns < tl.where(split == 0, n, 0), other=0.0)
    sums = sums.to(out.dtype.element_ty)
    real = (rows < m) & (columns < n)
    if ATOMIC:
        tl.atomic_add(out + rows.to(tl.int64) * n + columns, sums, mask=real, sem="relaxed")
    else:
        tl.store(out + (split.to(tl.int64) * m + rows) * n + columns, sums, mask=real)


@triton.jit
def add_planes(planes, out, size, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """Add the float32 planes from first to last, so that every run rounds alike."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = offsets < size
    total = tl.zeros((BLOCK,), tl.float32)
    for _ in tl.range(SPLITS, loop_unroll_factor=8):
        total += tl.load(planes + offsets, mask=real, other=0.0)
        planes += size
    tl.store(out + offsets, total.to(out.dtype.element_ty), mask=real)
