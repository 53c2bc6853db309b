"""Finds rotary position embeddings."""
