"""Fused models against their peers, whole model against whole model: `python -m benchmarks.race`."""
