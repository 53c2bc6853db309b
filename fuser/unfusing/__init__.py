"""Turns the low-bit operators back into standard ONNX."""

from fuser.unfusing.api import STYLES, UnfuseResult, unfuse

__all__ = ["STYLES", "UnfuseResult", "unfuse"]
