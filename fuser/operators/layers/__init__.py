"""The operators for norms, activations, rotary and attention."""
