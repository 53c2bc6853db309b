"""The passes that fuse norms, activations, rotary and attention."""
