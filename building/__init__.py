"""Builds the package: chooses a compiler for the native library, and makes wheels for other systems."""
