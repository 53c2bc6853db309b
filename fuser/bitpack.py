"""Codes to bytes and back, in MatMulNBits' order: the first code of a byte is in its lowest bits."""

import numpy as np
from numpy.typing import NDArray


def pack_bits(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Pack codes below 2**bits along the last axis, which is padded with zeros to a whole byte."""
    per_byte = 8 // bits
    if spare := -codes.shape[-1] % per_byte:
        codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, spare)])
    # One word holds the codes of one byte, so every pass runs over contiguous memory.
    words = np.ascontiguousarray(codes).view(f"<u{per_byte}")
    packed = words
    for place in range(1, per_byte):
        packed = packed | (words >> (place * (8 - bits)))
    return packed.astype(np.uint8)


def unpack_bits(packed: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Give one code per byte: the last axis grows 8 // bits times."""
    per_byte = 8 // bits
    stored = packed.astype(f"<u{per_byte}", order="C")
    words = stored
    for place in range(1, per_byte):
        words = words | (stored << (place * (8 - bits)))
    words &= int.from_bytes(bytes([2**bits - 1] * per_byte), "little")
    return words.view(np.uint8)
