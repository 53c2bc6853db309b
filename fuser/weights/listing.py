"""Chains and nodes as the report's steps."""

import onnx_ir as ir

from fuser.operators.checks import type_name
from fuser.results.report import Step
from matchers.graph.dag import Dag
from matchers.graph.ops import name_of
from matchers.lazy.cone import Cone
from matchers.weights.diagnosis import stored_codes


def _dims(shape: ir.Shape | None) -> tuple[int | str | None, ...] | None:
    return None if shape is None else tuple(dim if isinstance(dim, int) else dim.value for dim in shape)


def _type(dtype: ir.DataType | None) -> str | None:
    return None if dtype is None else type_name(dtype)


def _step(op: str, name: str, value: ir.Value, dag: Dag, cone: Cone | None = None) -> Step:
    if cone is not None and (expr := cone.exprs.get(value)) is not None:
        return Step(op, name, type_name(expr.dtype), expr.shape)
    dtype = dag.dtype(value)
    return Step(op, name, _type(dtype), _dims(dag.shape(value)))


def stored_step(value: ir.Value, dag: Dag) -> Step:
    op = "Input" if value.is_graph_input() and not value.is_initializer() else "Initializer"
    return _step(op, name_of(value), value, dag)


def node_step(node: ir.Node, dag: Dag, output: ir.Value | None = None) -> Step:
    if not node.outputs:
        return Step(node.op_type, name_of(node), None, None)
    return _step(node.op_type, name_of(node), output or node.outputs[0], dag)


def codes_of(cone: Cone) -> ir.Value:
    """The stored tensor that names a weight."""
    root = cone.exprs.get(cone.value)
    leaf = None if root is None else stored_codes(root) or root.source
    if leaf is not None and leaf.value is not None:
        return leaf.value
    # Shapes and indices are int64.
    ranks = {value: (x.dtype != ir.DataType.INT64, x.capacity) for value, x in cone.leaves.items()}
    return max(ranks, key=ranks.__getitem__, default=cone.value)


def chain_steps(cone: Cone, consumer: ir.Node, culprit: ir.Node | ir.Value | None = None) -> tuple[Step, ...]:
    """From the stored codes to the consumer, with the node at fault even if it lies on a side branch."""
    dag, codes = cone.dag, codes_of(cone)
    reached: set[object] = {codes}
    shown = []
    for node in cone.nodes:
        on_the_way = any(value in reached or (value and value.producer() in reached) for value in node.inputs)
        if on_the_way:
            reached.add(node)
        if (on_the_way or node is culprit) and node is not consumer:
            shown.append(node)
    steps = [_step(node.op_type, name_of(node), node.outputs[0], dag, cone) for node in shown]
    return (stored_step(codes, dag), *steps, node_step(consumer, dag))
