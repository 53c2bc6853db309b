"""Weights that indices pick from a stack at run time, as a router picks experts, or tokens their rows.

Gather(dequantize(codes), indices)    or    dequantize(Gather(codes, indices), Gather(scales, indices))

A picked value has the indices' axes first. What follows them, its tail, depends on one index alone.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod

import onnx_ir as ir

from matchers.graph.dag import Dag
from matchers.graph.ops import RESHAPES, UNPACKS
from matchers.graph.refusals import Refusal
from matchers.lazy.cone import Cone, constant_array
from matchers.lazy.elementwise import FLOAT_TYPES
from matchers.lazy.evaluate import take
from matchers.lazy.expr import Array, Concat, Expr, Reshape, Shape

# A Flatten would join the axes of the indices.
_RESHAPES = RESHAPES - {"Flatten"}


@dataclass(frozen=True, eq=False)
class Route:
    """How one value is picked."""

    value: ir.Value
    tail: Shape
    indices: ir.Value
    rank: int
    """Of the indices, without the last axis of 1 that GatherND's have."""
    nested: bool
    """Whether they have that axis."""
    count: int
    """The length of the stack."""
    stack: ir.Value
    """The largest stored value that is gathered on the way."""
    nodes: Mapping[ir.Node, Shape]
    """The nodes from the Gathers to the value, each with the tail that it gives."""


def find_routes(dag: Dag) -> dict[ir.Value, Route]:
    """For each value that is picked from stored tensors."""
    routes: dict[ir.Value, Route] = {}
    for node in dag.ordered(dag.graph):
        if node.domain or len(node.outputs) != 1 or dag.is_stored(node.outputs[0]):
            continue
        picked = [routes[x] for x in node.inputs if x in routes]
        route = _continued(dag, node, picked, routes) if picked else _started(dag, node)
        if route is not None:
            routes[route.value] = route
    return routes


def _static(dag: Dag, value: ir.Value, start: int = 0) -> Shape | None:
    """The sizes from axis `start` on, if they are all known."""
    if (shape := dag.shape(value)) is None or len(shape) < start:
        return None
    sizes = tuple(dim for dim in list(shape)[start:] if isinstance(dim, int))
    return sizes if len(sizes) == len(shape) - start else None


def _started(dag: Dag, node: ir.Node) -> Route | None:
    if node.op_type not in ("Gather", "GatherND") or len(node.inputs) != 2:
        return None
    (stack, indices), nested = node.inputs, node.op_type == "GatherND"
    if stack is None or indices is None or not dag.is_stored(stack):
        return None
    shape, rank = _static(dag, stack), dag.rank(indices)
    if (
        not shape
        or not shape[0]
        or rank is None
        or node.attributes.get_int("axis", 0) not in (0, -len(shape))
    ):
        return None
    if nested and (
        not rank or _static(dag, indices, rank - 1) != (1,) or node.attributes.get_int("batch_dims")
    ):
        return None
    return Route(
        node.outputs[0], shape[1:], indices, rank - nested, nested, shape[0], stack, {node: shape[1:]}
    )


def _continued(
    dag: Dag, node: ir.Node, picked: list[Route], routes: Mapping[ir.Value, Route]
) -> Route | None:
    # A longer way is no dequantization, and following it would take time in the square of its length.
    longest = 64
    first, output = picked[0], node.outputs[0]
    alike = all((x.indices, x.rank, x.count) == (first.indices, first.rank, first.count) for x in picked)
    tail = _static(dag, output, first.rank)
    nodes = {each: shape for route in picked for each, shape in route.nodes.items()}
    if not alike or tail is None or len(nodes) >= longest:
        return None
    if node.op_type in _RESHAPES:
        keeps_apart = node.inputs[0] is first.value and _keeps_lead(dag, node, first, tail)
    else:
        stored = all(x in routes or dag.is_stored(x) for x in dag.operands(node))
        keeps_apart = stored and _works_on_tail(dag, node, first.rank, tail, routes)
    if not keeps_apart:
        return None
    stack = max((route.stack for route in picked), key=lambda value: prod(_static(dag, value) or ()))
    return replace(first, value=output, tail=tail, stack=stack, nodes={**nodes, node: tail})


def _keeps_lead(dag: Dag, node: ir.Node, route: Route, tail: Shape) -> bool:
    """Whether a reshape leaves the indices' axes as they are. Its size does, for one that is not known."""
    before, after = (
        [dim if isinstance(dim, int) else dim.value for dim in list(dag.shape(value) or ())[: route.rank]]
        for value in (route.value, node.outputs[0])
    )
    unknown = [dim for dim in before if not isinstance(dim, int)]
    same = before == after and (node.op_type != "Reshape" or len(set(unknown)) == len(unknown))
    return prod(tail) == prod(route.tail) and (route.rank < 2 or same)


def _works_on_tail(dag: Dag, node: ir.Node, lead: int, tail: Shape, routes: Mapping[ir.Value, Route]) -> bool:
    """Whether the node treats all positions along its first `lead` axes alike, and each on its own."""
    op, attributes, operands = node.op_type, node.attributes, list(dag.operands(node))

    def aligned(value: ir.Value) -> bool:
        if value in routes:
            return len(routes[value].tail) == len(tail)
        shape = _static(dag, value)
        return shape is not None and prod(shape[: max(len(shape) - len(tail), 0)]) == 1

    if op in UNPACKS:
        return all(map(aligned, operands))
    if operands[0] not in routes:
        return False
    rank = lead + len(routes[operands[0]].tail)

    def in_tail(axis: int) -> bool:
        return lead <= axis + rank * (axis < 0) < rank

    picked = [routes[value] for value in operands[1:] if value in routes]
    if op == "DequantizeLinear":
        axis, every = attributes.get_int("axis", 1), len(picked) == len(operands) - 1
        if attributes.get_int("block_size", 0):
            return every and in_tail(axis) and all(map(aligned, operands))
        if picked:  # One scale for each matrix.
            return every and lead == 1 and axis in (0, -rank) and not any(route.tail for route in picked)
        return in_tail(axis) or _static(dag, operands[1]) in ((), (1,))
    if op == "Concat":
        return len(picked) == len(operands) - 1 and in_tail(attributes.get_int("axis", 0))
    if op == "Transpose":
        return list(attributes.get_ints("perm", range(rank)[::-1]))[:lead] == list(range(lead))
    if op == "Slice" and len(node.inputs) > 3 and node.inputs[3] is not None and not picked:
        axes = constant_array(dag, node.inputs[3], most=rank)
        return axes is not None and all(map(in_tail, axes.ravel().tolist()))
    return op == "Gather" and not picked and in_tail(attributes.get_int("axis", 0))


class RoutedCone(Cone):
    """Its value is the whole stack, [count, *tail]: what the nodes give for each index in turn."""

    def __init__(self, dag: Dag, route: Route, sample: Callable[[ir.Value], Array] | None = None) -> None:
        self._route = route
        outside = {x for node in route.nodes for x in dag.operands(node) if x.producer() not in route.nodes}
        super().__init__(dag, route.value, sample, dict.fromkeys(x for x in outside if not dag.is_stored(x)))
        self._span = range(route.count)

    def _lower_all(self) -> Expr:
        route = self._route
        # A scalar index has no axis along which all could be taken at once.
        spans = [range(route.count)] if route.rank else [range(at, at + 1) for at in range(route.count)]
        parts = [self._lower_span(span) for span in spans]
        stack = self.exprs[self.value] = Concat(parts, 0) if len(parts) > 1 else parts[0]
        stack.node = self.value.producer()
        return stack

    def _lower_span(self, span: range) -> Expr:
        route, self._span, self.exprs = self._route, span, {}
        for node in route.nodes:
            self._lowered.pop(node, None)
        part = super()._lower_all()
        if part.shape != self._shape(route.tail):
            raise Refusal("cannot-evaluate", part.node, "its shape is not the one that the model declares")
        return Reshape(part, (len(span), *route.tail))

    def _shape(self, tail: Shape) -> Shape:
        return (*[len(self._span), *[1] * self._route.rank][: self._route.rank], *tail)

    def _lower(self, node: ir.Node) -> list[Expr]:
        """The indices, and a Reshape's own operand that counts them, give way to the span."""
        route, source = self._route, node.inputs[0] if node.inputs else None
        gathers = node.op_type.startswith("Gather") and node.inputs[1] is route.indices
        if source is None or node not in route.nodes or not (gathers or node.op_type in _RESHAPES):
            return super()._lower(node)
        data, shape = self.exprs[source], self._shape(route.nodes[node])
        if gathers and len(self._span) < route.count:
            data = take(data, 0, self._span)
        if data.size != prod(shape):
            raise Refusal("cannot-evaluate", node, "its shape is not the one that the model declares")
        moved = Reshape(data, shape)
        moved.node = node
        return [moved]


def dequantized_rows(dag: Dag, gather: ir.Node, routes: Mapping[ir.Value, Route]) -> Route | None:
    """For an embedding that is dequantized after its Gather, the route from that to the float rows."""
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
