"""Reads an attention's mask as a function of (batch, query, key), and proves what it hides."""
