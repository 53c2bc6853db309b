"""What differs between writing for a stock runtime and for our own kernels.

A profile holds the facts about one runtime, as data. A backend holds the code for one family of runtimes:
fuser/backends has both. Passes ask the backend what to write, and never which one it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx_ir as ir

from fuser.contracts.caches import CacheBackend
from fuser.contracts.layers import LayerBackend
from fuser.contracts.weights import WeightBackend
from fuser.graph.editing import Patch
from fuser.storage.spool import Spool
from fuser.targets import Profile

if TYPE_CHECKING:
    from fuser.contracts.passes import PassFactory

StoredInputs = Sequence[ir.TensorProtocol | None]
"""The inputs of a low-bit product, but for the first."""


class JoinBackend(ABC):
    @abstractmethod
    def families(self, model: ir.Model) -> Iterator[list[ir.Node]]:
        """Products of one activation that one node could compute, in the order of its columns."""

    @abstractmethod
    def join(
        self, patch: Patch, spool: Spool, family: Sequence[ir.Node], tensors: Sequence[StoredInputs]
    ) -> tuple[ir.Node, Sequence[ir.Value]]:
        """Writes that node before the earliest of them. Gives it, and a value for each of their outputs."""


@dataclass(frozen=True)
class Backend:
    profile: Profile
    fallback: "Backend | None"
    """For the profile's fallback, which takes the weights that this one cannot."""
    weights: WeightBackend
    layers: LayerBackend
    caches: CacheBackend
    joins: JoinBackend
    before_lowering: Sequence["PassFactory"] = ()
    """The backend's own passes over our layer nodes."""
    after_lowering: Sequence["PassFactory"] = ()
    """Its own passes over the nodes that the runtime will see."""
