"""The order in which a weight is kept on a GPU.

The order is that of the left operand of NVIDIA's matrix instructions, so that the 16 bytes a thread loads are
exactly the codes it feeds to them, and no code passes between threads.

    words    int32 [chunk, tile, row 8, lane 4, half 2, word 2]
    scales   float [block, tile, row 8, half 2], and the zero points likewise

    column = 16 * tile + 8 * half + row
    k      = (256 * chunk + 128 * word) / bits + 8 * pair + 2 * lane + side

The code of (pair, side) is at bit `16 * side + bits * pair` of its word: one mask picks out two neighbours
along K, one in each half word.
"""

from dataclasses import dataclass

import torch

# Columns and K are padded to multiples of the largest tile, so that no load of a weight needs a mask.
COLUMN_MULTIPLE = 256
K_MULTIPLE = 256
_SLAB_CODES = 1 << 24


@dataclass(frozen=True)
class DeviceWeight:
    """A weight in GPU order. Zero points are floats here; `whole_zeros` says that they were integers."""

    words: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    bias: torch.Tensor | None
    whole_zeros: bool
    n: int
    k: int
    bits: int
    block_size: int

    @property
    def padded_n(self) -> int:
        return int(self.scales.shape[1])

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.words, self.scales, self.zeros, self.bias) if t is not None)


def pack(
    b: torch.Tensor,
    scales: torch.Tensor,
    zero_points: torch.Tensor | None,
    bias: torch.Tensor | None,
    *,
    k: int,
    bits: int,
    block_size: int,
) -> DeviceWeight:
    """Repack checked MatMulNBits operands on their device: b [n, blocks, bytes], scales [n, blocks]."""
    n, blocks = scales.shape
    padded_n, padded_k = _round_up(n, COLUMN_MULTIPLE), _round_up(k, K_MULTIPLE)
    words = b.new_zeros((padded_k * bits // 256, padded_n, 8), dtype=torch.int32)
    slab = _round_up(_SLAB_CODES // padded_k + 1, 16)
    # Padding repeats the last real code. It meets zeros in the activations, so it must not overflow float16
    # where the real codes do not.
    along_k = torch.arange(padded_k, device=b.device).clamp(max=k - 1)
    for start in range(0, n, slab):
        codes = _pad_rows(_unpack(b[start : start + slab].flatten(1), bits)[:, along_k], 16)
        words[:, start : start + len(codes)] = _words(codes, bits)

    whole_zeros = zero_points is not None and zero_points.dtype == torch.uint8
    if zero_points is not None and whole_zeros:
        # Either 16-bit type holds every integer below 256.
        narrow = torch.bfloat16 if scales.dtype == torch.bfloat16 else torch.float16
        zero_points = _unpack(zero_points, bits)[:, :blocks].to(narrow)
    padded_blocks = -(-padded_k // block_size)
    return DeviceWeight(
        words=words,
        scales=_table(scales, padded_blocks),
        zeros=None if zero_points is None else _table(zero_points, padded_blocks),
        bias=None if bias is None else bias.to(torch.float32, copy=True).contiguous(),
        whole_zeros=whole_zeros,
        n=n,
        k=k,
        bits=bits,
        block_size=block_size,
    )


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _pad_rows(table: torch.Tensor, multiple: int) -> torch.Tensor:
    return torch.nn.functional.pad(table, (0, 0, 0, -len(table) % multiple))


def _unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    places = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(places, dim=-1).flatten(1)


def _words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """From one code per byte [columns, k] to int32 [chunk, columns, 8]."""
    # tile, half, row, chunk, word, pair, lane, side -> chunk, tile, row, lane, half, word, side, pair
    split = codes.reshape(len(codes) // 16, 2, 8, -1, 2, 16 // bits, 4, 2)
    ordered = split.permute(3, 0, 2, 6, 1, 4, 7, 5).reshape(-1, 8 // bits)
    packed = ordered[:, 0].clone()
    for place in range(1, 8 // bits):
        packed |= ordered[:, place] << (place * bits)
    return packed.view(torch.int32).reshape(-1, len(codes), 8)


def _table(per_block: torch.Tensor, padded_blocks: int) -> torch.Tensor:
    """From [n, blocks] to [padded blocks, padded n], with the two halves of a tile interleaved."""
    padded = torch.nn.functional.pad(per_block, (0, padded_blocks - per_block.shape[1]))
    tiles = _pad_rows(padded, COLUMN_MULTIPLE).unflatten(0, (-1, 2, 8))
    return tiles.permute(3, 0, 2, 1).contiguous().flatten(1)
