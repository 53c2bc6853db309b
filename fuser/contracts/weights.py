"""How a backend stores low-bit weights."""

from abc import ABC
from dataclasses import dataclass

from fuser.targets import Profile


@dataclass(frozen=True)
class WeightBackend(ABC):
    profile: Profile
