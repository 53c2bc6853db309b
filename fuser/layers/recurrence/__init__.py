"""Recurrences: the gated delta rule and Mamba-2."""
