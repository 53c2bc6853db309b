"""How the stock backend writes layers."""

from fuser.contracts.layers import LayerBackend


class StockLayers(LayerBackend):
    pass
