"""Builds the report from what the passes returned, and from the finished model."""
