"""The widths that codes are written in. The kernels read this too, so it imports nothing."""

BITS = (2, 4, 8)
"""Those that fill a byte. Stock operators take no others."""
SPLIT_BITS = (3, 5, 6)
"""Those of which some codes are split between bytes."""
ALL_BITS = (2, 3, 4, 5, 6, 8)
CODEBOOK_LEVELS = 16


def whole_bits(bits: int) -> int:
    """The narrowest of BITS that holds such codes."""
    return min(each for each in BITS if each >= bits)
