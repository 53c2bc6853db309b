"""Writes a model and its data, atomically."""
