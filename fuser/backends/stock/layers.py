"""A stock runtime gets each layer as one of its own operators, or in standard ones."""

from fuser.contracts.layers import LayerBackend
from fuser.operators.operator import LayerOperator, Operator


class StockLayers(LayerBackend):
    def can_write(self, operator: Operator) -> bool:
        return isinstance(operator, LayerOperator) and operator.emit is not None

    def gains_by_opening(self, operator: LayerOperator, ours: LayerOperator, dtype: str) -> bool:
        support = self.profile.operator(operator.name, dtype)
        return support is not None and support.cost > 1
