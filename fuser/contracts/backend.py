"""What differs between writing for a stock runtime and for our own kernels.

A profile holds the facts about one runtime, as data. A backend holds the code for one family of runtimes:
fuser/backends has both. Passes ask the backend what to write, and never which one it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import onnx_ir as ir

from fuser.contracts.weights import WeightBackend
from fuser.errors import FuserError
from fuser.graph.editing import Patch
from fuser.operators.operator import LayerOperator, Operator
from fuser.storage.spool import Spool
from fuser.targets import Profile
from matchers.interface.description import Interface
from matchers.layers.analysis import Analysis

if TYPE_CHECKING:
    from fuser.contracts.passes import PassFactory

StoredInputs = Sequence[ir.TensorProtocol | None]
"""The inputs of a low-bit product, but for the first."""


@dataclass(frozen=True)
class LayerBackend(ABC):
    profile: Profile

    opens_integers: ClassVar[bool] = False
    """Whether its products of floats and codes are worth more than the runtime's own integer operators."""
    before_lowering: ClassVar[Sequence["PassFactory"]] = ()
    """The backend's own passes over our layer nodes."""
    after_lowering: ClassVar[Sequence["PassFactory"]] = ()
    """Its own passes over the nodes that the runtime will see."""

    @abstractmethod
    def has_kernel(self, ours: Operator) -> bool:
        """Whether a node of one of our operators may stay in the output, with all that it can do.

        Where it may not, a match has to stay within what the stock operators of its kind can do.
        """

    @abstractmethod
    def gains_by_opening(self, operator: LayerOperator, ours: LayerOperator, dtype: str) -> bool:
        """Whether a node of a stock operator ends up faster if it is converted to ours first."""

    @abstractmethod
    def families(self, model: ir.Model) -> Iterator[list[ir.Node]]:
        """Products of one activation that one node could compute, in the order of its columns."""

    @abstractmethod
    def join(
        self, patch: Patch, spool: Spool, family: Sequence[ir.Node], tensors: Sequence[StoredInputs]
    ) -> tuple[ir.Node, Sequence[ir.Value]]:
        """Writes that node before the earliest of them. Gives it, and a value for each of their outputs."""


class CannotShare(FuserError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"--shared-cache cannot be applied: {reason}")
        self.reason = reason


@dataclass(frozen=True)
class CacheBackend:
    """The nodes that it is given are TiledAttention with a past. By default it sets them no limits."""

    profile: Profile

    converts_caches: ClassVar[bool] = True
    """Whether a cache may have another type than the attention computes in."""
    needs_library: ClassVar[bool] = False
    """Whether the runtime has to load our kernels beside the model."""
    lends_caches: ClassVar[bool] = True
    """Whether an attention can read the shared cache of another without a copy."""
    sharing_notes: ClassVar[Sequence[str]] = ()
    """What else changes for the user of a shared cache."""

    def why_not(self, interface: Interface) -> str | None:
        """Why a decoder's caches are unlikely to be shared, if that shows before its layers are fused."""
        return None

    def could_share(self, analysis: Analysis, node: ir.Node) -> bool:
        """As far as can be told without changing the model."""
        return True

    def prepare_sharing(self, analysis: Analysis, mask: ir.Value | None, nodes: Sequence[ir.Node]) -> None:
        """Called while the caches still grow. `mask` is the model's input.

        Raises CannotShare, and then has changed nothing.
        """

    def check_shared(self, analysis: Analysis, node: ir.Node) -> None:
        """Called once the node has its lengths. Raises CannotShare if it could not be written in place."""

    def check_static(self, node: ir.Node) -> None:
        """Raises CannotShare unless the writer of a static cache works in place. That may be a scatter."""

    def notes_on_shared(self, nodes: Sequence[ir.Node]) -> Sequence[str]:
        """For the nodes whose caches were shared in the input already."""
        return ()


@dataclass(frozen=True)
class Backend:
    profile: Profile
    fallback: "Backend | None"
    """For the profile's fallback, which takes the weights that this one cannot."""
    weights: WeightBackend
    layers: LayerBackend
    caches: CacheBackend
