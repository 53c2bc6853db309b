"""What differs between writing for a stock runtime and for our own kernels.

A profile holds the facts about one runtime, as data. A backend holds the code for one family of runtimes:
fuser/backends has both. Passes ask the backend what to write, and never which one it is.
"""

from dataclasses import dataclass

from fuser.contracts.caches import CacheBackend
from fuser.contracts.layers import LayerBackend
from fuser.contracts.weights import WeightBackend
from fuser.targets import Profile


@dataclass(frozen=True)
class Backend:
    profile: Profile
    weights: WeightBackend
    layers: LayerBackend
    caches: CacheBackend
    fallback: "Backend | None"
    """For the profile's fallback, which takes the weights that this one cannot."""
