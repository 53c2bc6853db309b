"""The public home of the tiled layout, which the operators share with the kernels."""

from fuser.formats.tiled import TileLayout

__all__ = ["TileLayout"]
