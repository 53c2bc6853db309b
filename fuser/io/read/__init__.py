"""Loads a model, checks it, and mends what has only one meaning."""
