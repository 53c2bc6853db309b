"""How a low-bit weight is described and laid out, for the profiles, the operators and the kernels."""

from matchers.weights.widths import BITS

__all__ = [
    "ACCURACIES",
    "BITS",
    "DOMAIN",
    "INT8_LEVEL",
    "LAST_LOGITS",
    "LAST_SHOWN",
    "SHARED_CACHE",
    "UNPADDED_DISTANCES",
    "ZERO_POINTS",
    "is_block_size",
]

DOMAIN = "ai.fuser"
"""Of our own operators."""
SHARED_CACHE, LAST_LOGITS = "ai.fuser.shared_cache", "ai.fuser.last_logits"
"""In the metadata of a model that was written with --shared-cache, or with --last-logits."""
UNPADDED_DISTANCES = "ai.fuser.unpadded_distances"
"""In the metadata of a decoder that --genai changed, so that padding inside its past is no distance."""
LAST_SHOWN = "shown"
"""The value of LAST_LOGITS, and not "1", where the position is each row's last that its mask shows."""
ZERO_POINTS = ("none", "packed", "float")
ACCURACIES = ("exact", "int16", "int8")
"""From the finest to the coarsest. The native library numbers them, and the zero points, in this order."""
INT8_LEVEL = 4
"""MatMulNBits' `accuracy_level` for int8 activations."""


def is_block_size(size: int) -> bool:
    return size >= 16 and size & (size - 1) == 0
