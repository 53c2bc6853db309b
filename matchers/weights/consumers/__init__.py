"""How the operators that can read a weight use it."""
