"""The operators that hold a low-bit weight."""
