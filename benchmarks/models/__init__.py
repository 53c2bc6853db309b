"""The models that the benchmarks run: exports of real ones, and random weights in their shapes."""
