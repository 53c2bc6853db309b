"""Attention, with its masks and its cache."""
