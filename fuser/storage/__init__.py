"""Tensors whose bytes stay on disk until they are read."""
