"""Fits a weight to a target by lossless moves, packs it, and proves the packed bytes."""
