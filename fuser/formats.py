"""How a low-bit weight is described and laid out, for the profiles, the operators and the kernels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from matchers.weights.widths import ALL_BITS, BITS, SPLIT_BITS, whole_bits

__all__ = [
    "ACCURACIES",
    "ALL_BITS",
    "BITS",
    "BLOCK",
    "CROSS_CACHE",
    "DOMAIN",
    "ENCODES_ONCE",
    "FLOAT_ACTIVATIONS",
    "INT8_LEVEL",
    "LAST_LOGITS",
    "LAST_SHOWN",
    "MASKED_STATES",
    "NARROW_OUTPUTS",
    "REFUSES_PADDING",
    "SHARED_CACHE",
    "SPLIT_BITS",
    "UNPADDED_DISTANCES",
    "ZERO_POINTS",
    "is_block_size",
    "pack_bits",
    "unpack_bits",
    "whole_bits",
]

DOMAIN = "ai.fuser"
"""Of our own operators."""
SHARED_CACHE, LAST_LOGITS = "ai.fuser.shared_cache", "ai.fuser.last_logits"
"""In the metadata of a model that was written with --shared-cache, or with --last-logits."""
FLOAT_ACTIVATIONS = "ai.fuser.float_activations"
"""In the metadata of a model whose integer products lost their own rounding of activations."""
CROSS_CACHE = "ai.fuser.cross_cache"
"""In the metadata of an encoder that took over the keys and values of cross-attention, and of its decoder."""
ENCODES_ONCE = "ai.fuser.encodes_once"
"""In the metadata of an encoder that --genai changed, so that it computes a repeated row once."""
NARROW_OUTPUTS = "ai.fuser.narrow_outputs"
"""In the metadata of a model that gives another one its keys and values in the type of --cache-type."""
UNPADDED_DISTANCES = "ai.fuser.unpadded_distances"
"""In the metadata of a decoder that --genai changed, so that padding inside its past is no distance."""
MASKED_STATES = "ai.fuser.masked_states"
"""In the metadata of a decoder that --genai changed, so that padding enters none of its states."""
REFUSES_PADDING = "ai.fuser.refuses_padding"
"""In the metadata of a decoder that --genai changed, so that it fails on a padded batch."""
LAST_SHOWN = "shown"
"""The value of LAST_LOGITS, and not "1", where the position is each row's last that its mask shows."""
ZERO_POINTS = ("none", "packed", "float")
ACCURACIES = ("exact", "int16", "int8")
"""From the finest to the coarsest. The native library numbers them, and the zero points, in this order."""
INT8_LEVEL = 4
"""MatMulNBits' `accuracy_level` for int8 activations."""
_CACHED_WORDS = 2**14

BLOCK = 32


@dataclass(frozen=True)
class Scheme:
    """How a matrix is stored: codes of `bits`, and a scale for each `block` of neighbours along K."""

    bits: int
    block: int
    zero_point: bool
    """Whether each block has its own. Else it is the middle code, and a scale may be negative."""

    @classmethod
    def usual(cls, bits: int) -> "Scheme":
        """8 bits gain little from zero points."""
        return cls(bits, BLOCK, bits < 8)


def is_block_size(size: int) -> bool:
    return size >= 16 and size & (size - 1) == 0


def pack_bits(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Pack codes below 2**bits along the last axis, which is padded with zeros to a whole byte.

    The order is MatMulNBits': the first code of a byte is in its lowest bits. A code of 3, 5 or 6 bits
    may run on into the next byte.
    """
    if bits in SPLIT_BITS:
        return _regrouped(codes, 8, bits)[..., : -(-codes.shape[-1] * bits // 8)]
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
    """Give one code per byte: the last axis grows 8 / bits times, rounded down."""
    if bits in SPLIT_BITS:
        return _regrouped(packed, bits, 8)[..., : packed.shape[-1] * 8 // bits]
    per_byte = 8 // bits
    stored = packed.astype(f"<u{per_byte}", order="C")
    words = stored
    for place in range(1, per_byte):
        words = words | (stored << (place * (8 - bits)))
    words &= int.from_bytes(bytes([2**bits - 1] * per_byte), "little")
    return words.view(np.uint8)


def _regrouped(data: NDArray[np.uint8], old: int, new: int) -> NDArray[np.uint8]:
    """Codes that lie `old` bits apart, moved to lie `new` bits apart. Eight codes are one word meanwhile."""
    if spare := -data.shape[-1] % old:
        data = np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, spare)])
    eights = data.reshape(-1, old)
    result, mask = np.empty((len(eights), new), np.uint8), 2 ** min(old, new) - 1
    for start in range(0, len(eights), _CACHED_WORDS):
        some = eights[start : start + _CACHED_WORDS]
        words = np.zeros(len(some), "<u8")
        words.view(np.uint8).reshape(-1, 8)[:, :old] = some
        moved = words & mask
        for place in range(1, 8):
            moved |= (words >> place * old & mask) << place * new
        result[start : start + _CACHED_WORDS] = moved.view(np.uint8).reshape(-1, 8)[:, :new]
    return result.reshape(*data.shape[:-1], data.shape[-1] // old * new)
