"""What an operator is to us, and the operators that hold low-bit weights."""
