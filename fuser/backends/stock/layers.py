"""A stock runtime gets each layer as one of its own operators, or in standard ones."""

import onnx_ir as ir

from fuser.contracts.layers import LayerBackend
from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.operators.operator import LayerOperator, Operator
from fuser.registry import infer_shapes
from matchers.graph.ops import op_of, operands
from matchers.graph.scopes import all_nodes

_SUM_BROADCASTS_SINCE = 8


class StockLayers(LayerBackend):
    def can_write(self, operator: Operator) -> bool:
        return isinstance(operator, LayerOperator) and operator.emit is not None

    def gains_by_opening(self, operator: LayerOperator, ours: LayerOperator, dtype: str) -> bool:
        support = self.profile.operator(operator.name, dtype)
        return support is not None and support.cost > 1


class KeepResidualsApart(Pass):
    """The Add before a LayerNormalization becomes a Sum, which gives the same bits.

    onnxruntime would otherwise join them into SkipLayerNormalization at load, which is far slower than both.
    """

    group = "norm"

    def run(self, model: ir.Model) -> PassResult:
        joint = self.job.profile.operator("SkipLayerNormalization", "float32")
        if joint is None or joint.cost <= 1 or model.opset_imports.get("", 0) < _SUM_BROADCASTS_SINCE:
            return PassResult()
        before = (
            operands(node)[0].producer() for node in all_nodes(model) if op_of(node) == "LayerNormalization"
        )
        adds = [node for node in before if node is not None and op_of(node) == "Add"]
        if not adds:
            return PassResult()
        shapes = infer_shapes(model)
        adds = [node for node in adds if shapes.fact(node.outputs[0]).dtype == ir.DataType.FLOAT]
        for node in adds:
            node.op_type = "Sum"
        return PassResult(bool(adds))
