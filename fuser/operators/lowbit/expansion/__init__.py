"""A low-bit weight as a chain of standard operators."""
