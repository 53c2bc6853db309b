"""Constant subgraphs as lazy tensors, which can be computed one slab at a time."""
