"""Writes the fused nodes, and the few standard ones around them."""
