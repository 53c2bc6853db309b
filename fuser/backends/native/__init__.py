"""Writes our own operators, whose weights are tiled."""
