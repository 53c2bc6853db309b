"""Triton functions that turn the words of layout.py into numbers, in registers.

No integer is converted to a float. A code is masked into the mantissa of a float whose exponent gives the
code's lowest bit the value 1, so it reads as `offset + code`, and subtracting `offset + zero point` is exact.
In the 16-bit types, one instruction does each step for two codes.

Triton loads straight into a matrix instruction's registers only if all that lies between the load and the dot
is elementwise or a view, of loads and constants. A `tl.arange` of shifts, or a load of bytes, sends the
dequantized tile through shared memory instead. tests/gpu/test_compiled.py watches for that.
"""

import triton
import triton.language as tl


@triton.jit
def load_words(
    words,
    first_column,
    first_k,
    padded_n,
    k_left,
    BITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """The codes of BLOCK_N columns by BLOCK_K values of k, as [column, word, lane]."""
    CHUNKS: tl.constexpr = BLOCK_K * BITS // 256
    start = ((first_k // (256 // BITS)).to(tl.int64) * padded_n + first_column) * 8
    offsets = tl.arange(0, CHUNKS)[:, None] * padded_n * 8 + tl.arange(0, BLOCK_N * 8)[None, :]
    loaded = _load_rows(words + start + offsets, k_left, 256 // BITS)
    stored = tl.reshape(loaded, (CHUNKS, BLOCK_N // 16, 8, 4, 2, 2))  # chunk, tile, row, lane, half, word
    return tl.reshape(tl.permute(stored, (1, 4, 2, 0, 5, 3)), (BLOCK_N, CHUNKS * 2, 4))


@triton.jit
def load_blocks(
    table,
    first_column,
    first_k,
    padded_n,
    k_left,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Scales or zero points, as [column, block]. Only loads of whole words can be made ahead of their use."""
    BLOCKS: tl.constexpr = (BLOCK_K + BLOCK_SIZE - 1) // BLOCK_SIZE
    TYPE: tl.constexpr = table.dtype.element_ty
    PER_WORD: tl.constexpr = 32 // TYPE.primitive_bitwidth
    stride = padded_n // PER_WORD
    start = (first_k // BLOCK_SIZE).to(tl.int64) * stride + first_column // PER_WORD
    offsets = tl.arange(0, BLOCKS)[:, None] * stride + tl.arange(0, BLOCK_N // PER_WORD)[None, :]
    loaded = _load_rows(table.to(tl.pointer_type(tl.int32)) + start + offsets, k_left, BLOCK_SIZE)
    if PER_WORD == 2:
        loaded = _halves(loaded)
    stored = tl.reshape(loaded.to(TYPE, bitcast=True), (BLOCKS, BLOCK_N // 16, 8, 2))  # .., tile, row, half
    return tl.reshape(tl.permute(stored, (1, 3, 2, 0)), (BLOCK_N, BLOCKS))


@triton.jit
def spread(per_block, DEPTH: tl.constexpr):
    """From [column, block] to [column, DEPTH], by repeating each block's value."""
    COLUMNS: tl.constexpr = per_block.shape[0]
    BLOCKS: tl.constexpr = per_block.shape[1]
    repeated = tl.broadcast_to(per_block[:, :, None], (COLUMNS, BLOCKS, DEPTH // BLOCKS))
    return tl.reshape(repeated, (COLUMNS, DEPTH))


@triton.jit
def centre(
    packed, zeros, WHOLE_ZEROS: tl.constexpr, BITS: tl.constexpr, TYPE: tl.constexpr, PTX: tl.constexpr
):
    """`code - zero point` as [column, k]: exact in TYPE, unless the zero points have fractions."""
    COLUMNS: tl.constexpr = packed.shape[0]
    DEPTH: tl.constexpr = packed.shape[1] * 128 // BITS
    codes, offset = _offset_pairs(packed, 0, BITS, BITS, TYPE, PTX)
    codes, offset = _in_k_order(codes, COLUMNS, DEPTH, BITS), _in_k_order(offset, COLUMNS, DEPTH, BITS)
    if zeros is None:
        centred = codes - (offset + (1 << (BITS - 1)))
    elif WHOLE_ZEROS:
        centred = codes - (offset + spread(zeros.to(TYPE), DEPTH))
    else:
        centred = (codes - offset) - spread(zeros.to(TYPE), DEPTH)
    return centred


@triton.jit
def _load_rows(pointers, k_left, K_PER_ROW: tl.constexpr):
    """Load rows that each cover K_PER_ROW values of k. `k_left` is None where padding covers them all."""
    if k_left is None:
        loaded = tl.load(pointers, eviction_policy="evict_first")
    else:
        real = tl.arange(0, pointers.shape[0])[:, None] * K_PER_ROW < k_left
        loaded = tl.load(pointers, mask=real, other=0, eviction_policy="evict_first")
    return loaded


@triton.jit
def _halves(words):
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))


@triton.jit
def _masked(words, MASK: tl.constexpr, SET: tl.constexpr, PTX: tl.constexpr):
    """`words & MASK | SET`. From two constants ptxas makes two instructions, unless it is given the one."""
    if PTX:
        masked = tl.inline_asm_elementwise(
            f"lop3.b32 $0, $1, {MASK}, {SET}, 0xEA;", "=r,r", [words], tl.int32, is_pure=True, pack=1
        )
    else:
        masked = words & MASK | SET
    return masked


@triton.jit
def _paired_halves(words, PTX: tl.constexpr):
    """Halves that stay in one register. LLVM would take the word apart and put it together again."""
    if PTX:
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.int16, tl.int16), is_pure=True, pack=1
        )
        halves = tl.join(low, high)
    else:
        halves = _halves(words)
    return halves


@triton.jit
def _offset_pairs(
    packed,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    TYPE: tl.constexpr,
    PTX: tl.constexpr,
):
    """`offset + code`, and `offset`, for the codes at bits FIRST, FIRST + STRIDE, ... of each half word."""
    if STRIDE < 16:
        even, even_offset = _offset_pairs(packed, FIRST, STRIDE * 2, BITS, TYPE, PTX)
        odd, odd_offset = _offset_pairs(packed, FIRST + STRIDE, STRIDE * 2, BITS, TYPE, PTX)
        codes, offset = tl.join(even, odd), tl.join(even_offset, odd_offset)
    else:
        MANTISSA: tl.constexpr = TYPE.fp_mantissa_width
        # Codes that fit in the mantissa together share one shift, and differ in their exponent instead.
        ROOM: tl.constexpr = 16 if MANTISSA >= 16 else 8 if MANTISSA >= 8 else 4
        PLACE: tl.constexpr = FIRST % ROOM
        MASK: tl.constexpr = ((1 << BITS) - 1) << PLACE
        EXPONENT: tl.constexpr = (TYPE.exponent_bias + MANTISSA - PLACE) << MANTISSA
        shifted = packed >> (FIRST - PLACE)
        if tl.float32 == TYPE:
            codes = tl.join(
                _masked(shifted, MASK, EXPONENT, PTX), _masked(shifted >> 16, MASK, EXPONENT, PTX)
            )
        else:
            codes = _paired_halves(_masked(shifted, MASK * 0x10001, EXPONENT * 0x10001, PTX), PTX)
        codes = codes.to(TYPE, bitcast=True)
        offset = tl.full(codes.shape, 1 << (MANTISSA - PLACE), TYPE)
    return codes, offset


@triton.jit
def _in_k_order(pairs, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr):
    joined = tl.reshape(pairs, (COLUMNS, DEPTH * BITS // 128, 4, 2, 16 // BITS))  # .., word, lane, side, pair
    return tl.reshape(tl.permute(joined, (0, 1, 4, 2, 3)), (COLUMNS, DEPTH))
