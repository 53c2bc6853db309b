"""Our kernels run inside onnxruntime, so a layer may stay one of our operators, or become a stock one."""

from fuser.contracts.layers import LayerBackend
from fuser.formats import DOMAIN
from fuser.operators.operator import LayerOperator, Operator


class NativeLayers(LayerBackend):
    def can_write(self, operator: Operator) -> bool:
        return operator.domain == DOMAIN or (
            isinstance(operator, LayerOperator) and operator.emit is not None
        )

    def gains_by_opening(self, operator: LayerOperator, ours: LayerOperator, dtype: str) -> bool:
        return self.profile.operator(ours.name, dtype) is not None
