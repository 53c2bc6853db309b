"""Finds activations."""
