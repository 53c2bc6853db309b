"""The pass of `--quantize`: the one place that decides whether, and how, a float matrix is rounded."""
