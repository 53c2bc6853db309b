"""The two backends, and the one place that chooses between them."""

from fuser.backends.native.layers import NativeCaches, NativeLayers
from fuser.backends.native.weights import NativeWeights
from fuser.backends.stock.caches import StockCaches
from fuser.backends.stock.layers import StockLayers
from fuser.backends.stock.weights import StockWeights
from fuser.contracts.backend import Backend
from fuser.targets import Profile


def backend_for(profile: Profile) -> Backend:
    fallback = backend_for(profile.fallback) if profile.fallback else None
    if profile.tile_columns is None:
        return Backend(profile, fallback, StockWeights(profile), StockLayers(profile), StockCaches(profile))
    return Backend(profile, fallback, NativeWeights(profile), NativeLayers(profile), NativeCaches(profile))
