"""Inlines the local functions that stand between a low-bit weight and its consumer."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from fuser.operators import is_packed
from matchers.dag import Dag
from matchers.lazy.cone import stored_tensor

# Smaller integer tensors are shapes, masks and shifts.
_SMALLEST_WEIGHT_BYTES = 16


def inline_weight_functions(model: ir.Model) -> list[str]:
    """Gives their names. One body serves every call, while each call has a weight of its own."""
    inlined: list[str] = []
    while model.functions:
        dag = Dag(model, {})
        calls = [node for node in dag.graph if node.op_identifier() in model.functions]
        holders = _holders(model)
        wanted = {
            node.op_identifier()
            for node in calls
            if node.op_identifier() in holders or _has_codes(node) or _is_given_codes(dag, node)
        }
        if not wanted:
            break
        chosen = {model.functions[key] for key in wanted}
        InlinePass(criteria=chosen.__contains__)(model)
        inlined.extend(sorted(function.name for function in chosen))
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


def _is_given_codes(dag: Dag, call: ir.Node) -> bool:
    stored = [value for value in call.inputs if value is not None and dag.is_stored(value)]
    return any(
        any(_is_codes(stored_tensor(leaf)) for leaf in dag.leaves(value))
        or any(node.op_type == "DequantizeLinear" for node in dag.cone(value))
        for value in stored
    )


def _holders(model: ir.Model) -> set[ir.OperatorIdentifier]:
    """The functions that hold codes themselves, or call one that does."""
    bodies = {key: list(function.all_nodes()) for key, function in model.functions.items()}
    holders: set[ir.OperatorIdentifier] = set()
    while more := {
        key
        for key, nodes in bodies.items()
        if key not in holders and any(_has_codes(node) or node.op_identifier() in holders for node in nodes)
    }:
        holders |= more
    return holders
