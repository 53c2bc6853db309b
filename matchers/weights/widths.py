"""The widths that codes are written in. The kernels read this too, so it imports nothing."""

BITS = (2, 4, 8)
CODEBOOK_LEVELS = 16
