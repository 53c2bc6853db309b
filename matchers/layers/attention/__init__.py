"""Attention: two products of activations around a normalized exponential."""
