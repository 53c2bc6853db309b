"""Writes the operators that a runtime has of its own."""
