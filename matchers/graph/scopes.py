"""The graphs of a model: the main one and the bodies of If, Loop and Scan."""

from collections.abc import Iterator

import onnx_ir as ir

_GRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for attr in node.attributes.data.values():  # The view of the wrapper is several times slower.
        if attr.type in _GRAPHS and not attr.is_ref():
            yield from [attr.as_graph()] if attr.type == ir.AttributeType.GRAPH else attr.as_graphs()


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    """Every graph, each after the one that holds it."""
    graphs = [model.graph]
    for graph in graphs:
        graphs.extend(body for node in graph for body in bodies(node))
    return graphs


def all_nodes(model: ir.Model) -> list[ir.Node]:
    """Every node of a sorted model, each after those whose outputs it can read."""
    return [node for graph in all_graphs(model) for node in graph]
