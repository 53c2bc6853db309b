"""Inlines the local functions that stand between a low-bit weight and its consumer."""

import onnx_ir as ir

from fuser.graph.inlining import functions_holding, inline
from fuser.operators import is_packed
from fuser.passes.base import Pass
from matchers.graph.constants import stored_tensor
from matchers.graph.dag import Dag

# Smaller integer tensors are shapes, masks and shifts.
_SMALLEST_WEIGHT_BYTES = 16


class InlineFunctions(Pass):
    name = "inline"

    def run(self, model: ir.Model) -> bool:
        if inlined := _inline_weight_functions(model):
            self.job.findings.notes.append(
                f"local functions inlined, as they hold or read low-bit weights: {', '.join(inlined)}"
            )
        return bool(inlined)


def _inline_weight_functions(model: ir.Model) -> list[str]:
    """Gives their names. One body serves every call, while each call has a weight of its own."""
    inlined: list[str] = []
    while model.functions:
        dag = Dag(model, {})
        calls = [node for node in dag.graph if node.op_identifier() in model.functions]
        coded = _from_codes(dag, calls)
        holders = functions_holding(model, _has_codes)
        wanted = {
            node.op_identifier()
            for node in calls
            if node.op_identifier() in holders or _has_codes(node) or not coded.isdisjoint(node.inputs)
        }
        if not wanted:
            break
        inline(model, wanted)
        inlined.extend(sorted(name for _, name, _ in wanted))
    return inlined


def _is_codes(tensor: ir.TensorProtocol | None) -> bool:
    if tensor is None or not tensor.dtype.is_integer():
        return False
    return tensor.nbytes >= _SMALLEST_WEIGHT_BYTES and (tensor.dtype.bitwidth < 64 or len(tensor.shape) > 1)


def _has_codes(node: ir.Node) -> bool:
    tensors = [
        attr
        for attr in node.attributes.values()
        if attr.type == ir.AttributeType.TENSOR and not attr.is_ref()
    ]
    return is_packed(node) or any(_is_codes(attr.as_tensor()) for attr in tensors)


def _from_codes(dag: Dag, calls: list[ir.Node]) -> set[ir.Value]:
    """The stored arguments of the calls that come from codes."""
    stored = [value for call in calls for value in call.inputs if value is not None and dag.is_stored(value)]
    nodes = dag.cone(*stored)
    codes = [leaf for leaf in dag.leaves(*stored) if _is_codes(stored_tensor(leaf))]
    codes += [node.outputs[0] for node in nodes if node.op_type == "DequantizeLinear"]
    return dag.computed_from(codes, nodes).intersection(stored)
