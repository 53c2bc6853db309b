"""Compares two models by running them."""
