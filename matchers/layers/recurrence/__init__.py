"""Finds recurrences: the gated delta rule, Mamba, and plain linear attention."""
