"""The graphs of a model: the main one and the bodies of If, Loop and Scan."""

from collections.abc import Iterator

import onnx_ir as ir


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for attr in node.attributes.values():
        if attr.is_ref():
            continue
        if attr.type == ir.AttributeType.GRAPH:
            yield attr.as_graph()
        elif attr.type == ir.AttributeType.GRAPHS:
            yield from attr.as_graphs()


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    """Every graph, each after the one that holds it."""
    graphs = [model.graph]
    for graph in graphs:
        graphs.extend(body for node in graph for body in bodies(node))
    return graphs


def all_nodes(model: ir.Model) -> list[ir.Node]:
    """Every node of a sorted model, each after those whose outputs it can read."""
    return [node for graph in all_graphs(model) for node in graph]
