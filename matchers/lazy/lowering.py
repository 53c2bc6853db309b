"""One node as lazy tensors, by whichever module knows its operator."""

from collections.abc import Sequence

import onnx_ir as ir

from matchers.graph.dag import Dag
from matchers.graph.scopes import bodies
from matchers.lazy import einsum, elementwise, fallback, indexing, layout, quantize, sequences
from matchers.lazy.expr import Expr

# Each gives None for the cases that it leaves to the fallback.
_PARTIAL = {**indexing.LOWERINGS, "Einsum": einsum.lower}


def lower_node(call: layout.Call, items: Sequence[Expr] | None, dag: Dag) -> list[Expr]:
    """Its outputs, or the items of the sequence that it gives. `items` are those of its first input."""
    lowered = _lower(call, items, dag)
    if call.node.op_type not in sequences.WRITERS and len(lowered) != len(call.node.outputs):
        raise ValueError(f"it gives {len(lowered)} results for {len(call.node.outputs)} outputs")
    for expr in lowered:
        _attribute(expr, call.node)
    return lowered


def _lower(call: layout.Call, items: Sequence[Expr] | None, dag: Dag) -> list[Expr]:
    node = call.node
    if node.op_type == "DequantizeLinear" and node.domain in ("", "com.microsoft"):
        return [quantize.dequantize(call)]
    if node.op_type == "QuantizeLinear" and node.domain in ("", "com.microsoft"):
        return [quantize.quantize(call, 1 if node.domain else dag.opset)]
    if node.domain:
        raise ValueError(f"it is not a standard operator, but one of {node.domain}")
    if next(bodies(node), None) is not None:
        raise ValueError("control flow in a constant is never run, as it may not end")
    if items is not None or node.op_type in sequences.WRITERS:
        return sequences.lower(call, list(items or ()))
    if node.op_type in _PARTIAL and (result := _PARTIAL[node.op_type](call)) is not None:
        return [result]
    if node.op_type == "CastLike" and (like := node.inputs[1]) is not None:
        # Where the DAG does not know the type, the operand is part of the cone.
        *_, last = filter(None, call.operands)
        return [elementwise.cast(call.data, dag.dtype(like) or last.dtype)]
    if (moved := layout.lower(call)) is not None:
        return moved
    mapped = elementwise.lower(node, call.operands)
    return [mapped] if mapped is not None else fallback.lower(call, dag.opset)


def _attribute(result: Expr, node: ir.Node) -> None:
    """Mark the primitives that a node was lowered to as that node's."""
    pending = [result]
    while pending:
        expr = pending.pop()
        if expr.node is None and expr.inputs:
            expr.node = node
            pending.extend(expr.inputs)
