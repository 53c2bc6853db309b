"""Checks that each value has one writer and that every reader can come after it, and sorts the nodes."""

from collections.abc import Iterable

import networkx as nx
import onnx

from fuser.errors import InvalidModel
from fuser.io.proto.walks import Scope, describe, scopes_within, subgraphs

_GIVEN = -1


def sort_nodes(model: onnx.ModelProto) -> None:
    roots: list[Scope] = [model.graph, *model.functions]
    for root in roots:
        for name, reader in _sort(root).items():
            raise InvalidModel(f"dangling input: {describe(reader)} reads {name!r}, which nothing provides")
    _refuse_recursion(model)


def _sort(scope: Scope) -> dict[str, onnx.NodeProto]:
    """Sort a scope and those inside it. Returns the names that it takes from outside, with a reader."""
    nodes = list(scope.node)
    writers = _writers(scope, nodes)
    captured: dict[str, onnx.NodeProto] = {}
    edges = []
    for index, node in enumerate(nodes):
        reads = dict.fromkeys(filter(None, node.input), node)
        for body in subgraphs(node):
            reads = _sort(body) | reads
        for name, reader in reads.items():
            if name not in writers:
                captured.setdefault(name, reader)
            elif writers[name] != _GIVEN:
                edges.append((writers[name], index))
    for name in _names(scope.output):
        if name not in writers:
            raise InvalidModel(f"dangling output: nothing in graph {scope.name!r} provides {name!r}")
    if any(writer >= reader for writer, reader in edges):
        dag: nx.DiGraph[int] = nx.DiGraph(edges)
        dag.add_nodes_from(range(len(nodes)))
        if (index_on_cycle := _on_a_cycle(dag)) is not None:
            raise InvalidModel(f"the graph has a cycle through {describe(nodes[index_on_cycle])}")
        del scope.node[:]
        scope.node.extend(nodes[index] for index in nx.lexicographical_topological_sort(dag))
    return captured


def _writers(scope: Scope, nodes: list[onnx.NodeProto]) -> dict[str, int]:
    given = {"inputs": _names(scope.input)}
    if isinstance(scope, onnx.GraphProto):
        given["initializers"] = [tensor.name for tensor in scope.initializer]
    writers: dict[str, int] = {}
    for kind, names in given.items():
        seen = set()
        for name in names:
            if not name:
                raise InvalidModel(f"one of the {kind} of graph {scope.name!r} has no name")
            if name in seen:
                raise InvalidModel(f"two {kind} are named {name!r}")
            seen.add(name)
            writers[name] = _GIVEN
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in writers:
                raise InvalidModel(f"{name!r} is defined twice, the second time by {describe(node)}")
            writers[name] = index
    return writers


def _names(ends: Iterable[str | onnx.ValueInfoProto]) -> list[str]:
    return [end if isinstance(end, str) else end.name for end in ends]


def _on_a_cycle(graph: "nx.DiGraph[int]") -> int | None:
    knots = [min(group) for group in nx.strongly_connected_components(graph) if len(group) > 1]
    return min([*knots, *nx.nodes_with_selfloops(graph)], default=None)


def _refuse_recursion(model: onnx.ModelProto) -> None:
    indices: dict[tuple[str, str, str], int] = {}
    for index, function in enumerate(model.functions):
        if indices.setdefault((function.domain, function.name, function.overload), index) != index:
            raise InvalidModel(f"two functions are named {function.name!r}")
    calls: nx.DiGraph[int] = nx.DiGraph()
    for index, function in enumerate(model.functions):
        keys = ((n.domain, n.op_type, n.overload) for scope in scopes_within(function) for n in scope.node)
        calls.add_edges_from((index, indices[key]) for key in keys if key in indices)
    if (caller := _on_a_cycle(calls)) is not None:
        raise InvalidModel(f"the functions have a cycle: {model.functions[caller].name!r} calls itself")
