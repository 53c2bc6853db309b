"""The two backends, and the one place that chooses between them."""

from fuser.backends.native.caches import NativeCaches
from fuser.backends.native.combining import CombineNodes
from fuser.backends.native.joining import NativeJoins
from fuser.backends.native.layers import NativeLayers
from fuser.backends.native.weights import NativeWeights
from fuser.backends.stock.caches import StockCaches
from fuser.backends.stock.joining import StockJoins
from fuser.backends.stock.layers import KeepResidualsApart, StockLayers
from fuser.backends.stock.weights import StockWeights
from fuser.contracts.backend import Backend
from fuser.targets import Profile


def backend_for(profile: Profile) -> Backend:
    fallback = backend_for(profile.fallback) if profile.fallback else None
    if profile.tile_columns is None:
        stock = StockWeights(profile), StockLayers(profile), StockCaches(profile), StockJoins()
        return Backend(profile, fallback, *stock, after_lowering=(KeepResidualsApart,))
    native = NativeWeights(profile), NativeLayers(profile), NativeCaches(profile), NativeJoins()
    return Backend(profile, fallback, *native, before_lowering=(CombineNodes,))
