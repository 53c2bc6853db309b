"""How a backend keeps a decoder's caches."""

from abc import ABC
from dataclasses import dataclass

from fuser.targets import Profile


@dataclass(frozen=True)
class CacheBackend(ABC):
    profile: Profile
