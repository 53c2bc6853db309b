"""A stock runtime gets each layer as one of its own operators, or in standard ones."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from fuser.backends.stock.integers import MultiplyIntegers, takes_integers
from fuser.contracts.backend import LayerBackend, StoredInputs
from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.graph.editing import Patch
from fuser.layers.activation import operator as activation
from fuser.layers.attention import operator as attention
from fuser.operators.lowbit import matmul_nbits
from fuser.operators.operator import LayerOperator, Operator
from fuser.registry import infer_shapes
from fuser.storage.spool import Spool
from matchers.graph.constants import constant_tensor
from matchers.graph.ops import op_of, operands
from matchers.graph.scopes import all_nodes

_SUM_BROADCASTS_SINCE = 8
# Between a product and its attention there may be a Reshape, a norm, a rotary or a Clip.
_FARTHEST = 6
_STORED_INPUTS = ("weight", "scales", "zero_points", "g_idx", "bias")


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


class StockLayers(LayerBackend):
    after_lowering = (KeepResidualsApart, MultiplyIntegers)

    def has_kernel(self, ours: Operator) -> bool:
        return False

    def gains_by_opening(self, operator: LayerOperator, ours: LayerOperator, dtype: str) -> bool:
        support = self.profile.operator(operator.name, dtype)
        return support is not None and support.cost > 1

    def families(self, model: ir.Model) -> Iterator[list[ir.Node]]:
        """The Q, K and V of an attention, or the gate and up of an activation."""
        for node in all_nodes(model):
            if attention.OPERATOR.describes(node) or activation.OPERATOR.describes(node):
                found = list(dict.fromkeys(filter(None, map(_projection, operands(node)[:3]))))
                family = [each for each in found if _form(each) == _form(found[-1])]
                # Integer products share their rounding as they are, and a Split would only copy.
                is_integer = any(takes_integers(self.profile, each) for each in family)
                if len({each.graph for each in family}) == 1 and not is_integer:
                    yield family

    def join(
        self, patch: Patch, spool: Spool, family: Sequence[ir.Node], tensors: Sequence[StoredInputs]
    ) -> tuple[ir.Node, Sequence[ir.Value]]:
        """One MatMulNBits and a Split. Every stored input has the output columns on its first axis."""
        first = patch.anchor
        inputs = [first.inputs[0]]
        for role, parts in zip(_STORED_INPUTS, zip(*tensors, strict=True), strict=False):
            stacked = None
            if parts[0] is not None:
                shape = [sum(part.shape[0] for part in parts), *parts[0].shape.numpy()[1:]]
                stacked = spool.add((part.numpy() for part in parts), parts[0].dtype, shape)
            inputs.append(None if stacked is None else patch.constant(f"joint_{role}", stacked))
        widths = [each.attributes["N"].as_int() for each in family]
        joint = patch.node(first.op_type, inputs, {**first.attributes, "N": sum(widths)}, domain=first.domain)
        return joint, patch.split(joint.outputs[0], widths)


def _projection(value: ir.Value) -> ir.Node | None:
    """The MatMulNBits that a value comes from, if no other node reads its stored inputs."""
    for _ in range(_FARTHEST):
        if (node := value.producer()) is None or not operands(node) or len(node.outputs) > 1:
            return None
        if matmul_nbits.OPERATOR.describes(node):
            stored, has_g_idx = operands(node)[1:], len(node.inputs) > 4 and node.inputs[4] is not None
            owns_them = all(constant_tensor(x) and len(x.uses()) == 1 for x in stored)
            return node if owns_them and not has_g_idx else None
        value = operands(node)[0]
    return None


def _form(node: ir.Node) -> object:
    tensors = (constant_tensor(value) if value else None for value in node.inputs[1:])
    attributes = {name: attr.value for name, attr in node.attributes.items() if name != "N"}
    return (
        node.inputs[0],
        attributes,
        [tensor and (tensor.dtype, tensor.shape.numpy()[1:]) for tensor in tensors],
    )
