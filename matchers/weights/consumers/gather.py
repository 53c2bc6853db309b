"""An embedding: Gather of the rows (or columns) of a matrix, by indices that come at run time.

It may be dequantized afterwards:
Gather(codes, ids) -> Cast -> Sub -> Mul(Gather(scales, ids))    is    Gather(the dequantized table, ids)
"""

from collections.abc import Mapping

import onnx_ir as ir

from matchers.graph.dag import CODE_TYPES, Dag
from matchers.lazy.elementwise import FLOAT_TYPES
from matchers.lazy.expr import Shape
from matchers.weights.consumers.use import Site, Use, transposed
from matchers.weights.routes import Route


def match_gather(site: Site, shape: Shape, dag: Dag) -> Use:
    if dag.dtype(site.weight) in CODE_TYPES:
        raise site.unsupported(
            "the Gather takes its codes, and what follows is no dequantization of each row alone"
        )
    axis = site.node.attributes.get_int("axis", 0)
    if len(shape) != 2 or not -2 <= axis < 2:
        raise site.unsupported(f"the Gather takes axis {axis} of a table of rank {len(shape)}, not a matrix")
    if axis % 2 == 0:
        return Use("gather", site.other, (0,), (1,), column_axis=None, rank=dag.rank(site.other))
    rank = site.rank_of_other(dag)
    return Use("gather", site.other, (1,), (0,), (), transposed([rank, *range(rank)]), (), None, rank)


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
        elif is_float and node.op_type in ("Mul", "Div", "DequantizeLinear"):
            scaled.add(route.value)
        is_a_row_per_index = len(route.tail) == 1 and dag.rank(route.value) == route.rank + 1
        if is_float and route.value in scaled and is_a_row_per_index:
            found = route
        pending.update(node.successors())
    return found


def _belongs_to_the_table(node: ir.Node, scaled: set[ir.Value], routes: Mapping[ir.Value, Route]) -> bool:
    """After the scale come at most the rows' own offsets, and a change of shape or type."""
    if node.op_type in ("Add", "Sub"):
        return all(value in routes for value in node.inputs) and not scaled.issuperset(node.inputs)
    return node.op_type in ("Cast", "Reshape", "Squeeze", "Identity")
