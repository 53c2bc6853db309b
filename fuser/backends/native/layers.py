"""How the native backend writes layers."""

from fuser.contracts.layers import LayerBackend


class NativeLayers(LayerBackend):
    pass
