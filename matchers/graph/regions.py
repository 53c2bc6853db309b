"""A region is a few nodes of one graph that are to be replaced as a whole."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import networkx as nx
import onnx_ir as ir

from matchers.graph.dag import Dag
from matchers.graph.ops import op_of

MOST_NODES = 256
"""No search for a region goes further, so the time to find them all is linear in the graph."""


def reads_only_shape(node: ir.Node) -> bool:
    return op_of(node) == "Shape"


@dataclass(frozen=True)
class Region:
    nodes: Sequence[ir.Node]
    """In running order."""
    outputs: Sequence[ir.Value]
    """The values that a replacement has to give. The first is the main result."""

    @classmethod
    def of(cls, dag: Dag, nodes: Iterable[ir.Node], outputs: Sequence[ir.Value]) -> "Region":
        """Those of `nodes` that the outputs are computed from."""
        among = dag.graph.subgraph(set(nodes))
        last = {producer for value in outputs if (producer := value.producer()) is not None}
        return cls(dag.ordered(last.union(*(nx.ancestors(among, node) for node in last))), outputs)

    @property
    def values(self) -> list[ir.Value]:
        return [value for node in self.nodes for value in node.outputs]

    @property
    def inputs(self) -> list[ir.Value]:
        inside = set(self.values)
        read = (value for node in self.nodes for value in node.inputs)
        return list(dict.fromkeys(value for value in read if value is not None and value not in inside))

    def escape(self, shared: Collection[ir.Node] = ()) -> ir.Value | None:
        """A value inside that something outside reads, other than for its shape.

        The outputs of `shared` nodes may be read: those nodes then stay for their other readers.
        """
        inside = set(self.nodes)
        for value in self.values:
            if value not in self.outputs and value.producer() not in shared:
                outside = [node for node in value.consumers() if node not in inside]
                if value.is_graph_output() or not all(map(reads_only_shape, outside)):
                    return value
        return None

    def makes_cycle(self, dag: Dag) -> bool:
        """Whether a path leaves the region at an output and comes back, as one node could not.

        A Shape of a value inside does not count, since the replacement answers it from the inputs.
        """
        inside, end = set(self.nodes), dag.position(self.nodes[-1])

        def is_on_the_way(node: ir.Node) -> bool:
            answered = reads_only_shape(node) and not inside.isdisjoint(dag.graph.pred[node])
            return dag.position(node) <= end and not answered

        # A filtered view would do, but `descendants` counts its nodes, which walks the whole graph.
        def onwards(node: ir.Node) -> Iterator[ir.Node]:
            return filter(is_on_the_way, dag.graph.succ[node])

        sources = (producer for value in self.outputs if (producer := value.producer()) is not None)
        edges = (edge for source in sources for edge in nx.generic_bfs_edges(dag.graph, source, onwards))
        reached = {node for _, node in edges} - inside
        return any(not inside.isdisjoint(dag.graph.succ[node]) for node in reached)
