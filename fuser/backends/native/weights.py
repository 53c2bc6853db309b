"""How the native backend stores low-bit weights."""

from fuser.contracts.weights import WeightBackend


class NativeWeights(WeightBackend):
    pass
