"""Activations, gated or plain."""
