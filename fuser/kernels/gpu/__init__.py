"""The Triton backend. See docs/internals/kernels.md.

Importing this package, backend.py or tuning.py imports neither torch nor triton, and no import touches a GPU.
"""
