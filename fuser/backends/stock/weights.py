"""How the stock backend stores low-bit weights."""

from fuser.contracts.weights import WeightBackend


class StockWeights(WeightBackend):
    pass
