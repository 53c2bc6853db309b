"""TiledAttention writes any cache in place, under any mask, and converts its type as it goes."""

from fuser.contracts.caches import CacheBackend


class NativeCaches(CacheBackend):
    needs_library = True
