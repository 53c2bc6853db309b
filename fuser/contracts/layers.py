"""How a backend writes layers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from fuser.operators.operator import LayerOperator, Operator
from fuser.targets import Profile


@dataclass(frozen=True)
class LayerBackend(ABC):
    profile: Profile

    @abstractmethod
    def can_write(self, operator: Operator) -> bool:
        """Whether a layer may end up as this operator. The profile then tells in which types and forms.

        Where one of ours may not, a match has to stay within what the stock operators of its kind can do.
        """

    @abstractmethod
    def gains_by_opening(self, operator: LayerOperator, ours: LayerOperator, dtype: str) -> bool:
        """Whether a node of a stock operator ends up faster if it is converted to ours first."""
