"""Embeddings that are dequantized after their Gather.

Gather(codes, ids) -> Cast -> Sub -> Mul(Gather(scales, ids))    is    Gather(the dequantized table, ids)
"""

from collections.abc import Mapping

import onnx_ir as ir

from matchers.graph.dag import Dag
from matchers.lazy.elementwise import FLOAT_TYPES
from matchers.weights.routes import Route

_SCALING = ("Mul", "Div", "DequantizeLinear")


def dequantized_rows(dag: Dag, gather: ir.Node, routes: Mapping[ir.Value, Route]) -> Route | None:
    """The route from a Gather of codes to the float rows. None if there is no such route."""
    found: Route | None = None
    scaled: set[ir.Value] = set()
    pending = {gather}
    while pending:
        pending.remove(node := min(pending, key=dag.position))
        route = routes.get(node.outputs[0]) if node.outputs else None
        if route is None or not route.rank or route.nested or node.graph is not gather.graph:
            continue
        is_float = dag.dtype(route.value) in FLOAT_TYPES
        if not scaled.isdisjoint(node.inputs):
            if not _belongs_to_the_table(node, scaled, routes):
                continue
            scaled.add(route.value)
        elif is_float and node.op_type in _SCALING:
            scaled.add(route.value)
        if is_float and route.value in scaled and len(route.tail) == 1 and _has_axes_of_indices(dag, route):
            found = route
        pending.update(node.successors())
    return found


def _belongs_to_the_table(node: ir.Node, scaled: set[ir.Value], routes: Mapping[ir.Value, Route]) -> bool:
    """After the scale come at most the rows' own offsets, and a change of shape or type."""
    if node.op_type in ("Add", "Sub"):
        return all(value in routes for value in node.inputs) and not scaled.issuperset(node.inputs)
    return node.op_type in ("Cast", "Reshape", "Squeeze", "Identity")


def _has_axes_of_indices(dag: Dag, route: Route) -> bool:
    return dag.rank(route.value) == route.rank + 1
