"""Finds a model's tokens, positions, masks, states and logits, by data flow. Names are only hints."""
