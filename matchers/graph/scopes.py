"""The graphs of a model: the main one and the bodies of If, Loop and Scan."""

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from matchers.graph.ops import operands

_GRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for attr in node.attributes.data.values():  # The view of the wrapper is several times slower.
        if attr.type in _GRAPHS and not attr.is_ref():
            yield from [attr.as_graph()] if attr.type == ir.AttributeType.GRAPH else attr.as_graphs()


def read_by(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what the nodes of its bodies take from the graphs around it."""
    inner = ((value, body) for body in bodies(node) for each in body for value in read_by(each))
    return [*operands(node), *(value for value, body in inner if value.graph is not body)]


def all_graphs(model: ir.Model, *, functions: bool = False) -> list[ir.Graph]:
    """The main graph, the local functions if asked for, and every body, each after the one that holds it."""
    graphs = [model.graph, *(function.graph for function in model.functions.values() if functions)]
    for graph in graphs:
        graphs.extend(body for node in graph for body in bodies(node))
    return graphs


def all_nodes(model: ir.Model) -> list[ir.Node]:
    """Every node of a sorted model, each after those whose outputs it can read."""
    return [node for graph in all_graphs(model) for node in graph]


def upstream(
    model: ir.Model, nodes: Iterable[ir.Node | None], stops_at: Callable[[ir.Node], bool] = lambda _: False
) -> set[ir.Node]:
    """The nodes, and all that they are computed from, through branches and loops."""
    found: set[ir.Node] = set()
    if not (pending := list(nodes)):
        return found
    owners = {x: node for node in all_nodes(model) for body in bodies(node) for x in body.inputs}
    while pending:
        if (node := pending.pop()) is None or node in found or stops_at(node):
            continue
        found.add(node)
        for value in (*operands(node), *(y for body in bodies(node) for y in body.outputs)):
            pending.append(value.producer() or owners.get(value))
    return found
