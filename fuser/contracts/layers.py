"""How a backend writes layers."""

from abc import ABC
from dataclasses import dataclass

from fuser.targets import Profile


@dataclass(frozen=True)
class LayerBackend(ABC):
    profile: Profile
