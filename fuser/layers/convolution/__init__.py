"""Short convolutions, with their state, activation and gates."""
