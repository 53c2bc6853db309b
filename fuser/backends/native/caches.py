"""How the native backend keeps a decoder's caches."""

from fuser.contracts.caches import CacheBackend


class NativeCaches(CacheBackend):
    pass
