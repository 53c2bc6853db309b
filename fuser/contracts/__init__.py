"""What a pass is given and returns, and what it may ask of a backend. Both sides import these."""
