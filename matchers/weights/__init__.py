"""Finds the low-bit weights, and reads each as codes, scales and zero points."""
