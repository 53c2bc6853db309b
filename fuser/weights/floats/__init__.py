"""Matrices that are stored as floats: recovered if they were folded, and else quantized if that is asked."""
