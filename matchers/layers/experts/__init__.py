"""Finds blocks of experts."""
