"""Real models, fused and measured: `python -m benchmarks.race`. parts.py lists what is measured."""
