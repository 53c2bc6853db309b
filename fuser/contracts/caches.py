"""How a backend keeps a decoder's caches, and what a folder needs to run them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir

from fuser.errors import FuserError
from fuser.targets import Profile
from matchers.layers.analysis import Analysis


class CannotShare(FuserError):
    @classmethod
    def because(cls, reason: str) -> "CannotShare":
        return cls(f"--shared-cache cannot be applied: {reason}")


@dataclass(frozen=True)
class CacheBackend:
    """The nodes that it is given are TiledAttention with a past. By default it sets them no limits."""

    profile: Profile

    converts_caches: ClassVar[bool] = True
    """Whether a cache may have another type than the attention computes in."""
    needs_library: ClassVar[bool] = False
    """Whether the runtime has to load our kernels beside the model."""
    sharing_notes: ClassVar[Sequence[str]] = ()
    """What else changes for the user of a shared cache."""

    def could_share(self, analysis: Analysis, node: ir.Node) -> bool:
        """As far as can be told without changing the model."""
        return True

    def prepare_sharing(self, analysis: Analysis, mask: ir.Value, nodes: Sequence[ir.Node]) -> None:
        """Called while the caches still grow. `mask` is the model's input. Raises CannotShare."""

    def check_shared(self, analysis: Analysis, node: ir.Node) -> None:
        """Called once the node has its lengths. Raises CannotShare if it could not be written in place."""

    def notes_on_shared(self, nodes: Sequence[ir.Node]) -> Sequence[str]:
        """For the nodes whose caches were shared in the input already."""
        return ()
