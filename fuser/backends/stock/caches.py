"""How the stock backend keeps a decoder's caches."""

from fuser.contracts.caches import CacheBackend


class StockCaches(CacheBackend):
    pass
