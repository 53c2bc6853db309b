"""Reads an ONNX graph and finds its low-bit weights. Changes nothing, and does no file I/O."""
