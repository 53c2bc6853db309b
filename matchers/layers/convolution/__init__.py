"""Short convolutions: each channel has its own few taps along the tokens."""
