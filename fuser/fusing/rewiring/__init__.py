"""Makes an encoder give the keys and values of cross-attention, and one decoder read them."""
