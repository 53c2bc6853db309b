"""Finds the norms, activations, rotaries and attentions of a model by what they compute."""
