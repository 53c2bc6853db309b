"""The model as a networkx DAG over its nodes, and what each value depends on."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from enum import Flag, auto

import networkx as nx
import onnx_ir as ir

from matchers.graph.ops import MAYBE_RANDOM, MOVES, UNPACKS
from matchers.graph.scopes import all_graphs, bodies

Types = Mapping[ir.Value, tuple[ir.DataType | None, ir.Shape | None]]
CODE_TYPES = frozenset({ir.DataType.INT4, ir.DataType.UINT4, ir.DataType.INT8, ir.DataType.UINT8})

# What a chain over graph inputs may hold. Such chains are checked on samples only, so operators that
# single out a few values (Equal, Clip, Min, Max) are not among them.
_UNPACKING = MOVES | UNPACKS | {"Gather", "Shape", "DequantizeLinear"}


class Depends(Flag):
    """What a value depends on, besides constants."""

    NOTHING = 0
    OVERRIDABLE = auto()
    """An initializer that is also a graph input."""
    INPUT = auto()
    """A graph input of fixed shape, through nothing but unpacking operators: it may be part of a weight."""
    CODES = auto()
    """Such an input of a type that can hold codes."""
    ACTIVATIONS = auto()


class Dag:
    """Edges follow data, into subgraphs too. The model must be sorted, and not change while this is used."""

    def __init__(self, model: ir.Model, types: Types) -> None:
        self.model = model
        self.opset = model.opset_imports.get("", 1)
        self.types = types
        self.graph: nx.DiGraph[ir.Node] = nx.DiGraph()
        self._position: dict[ir.Node, int] = {}
        self._operands: dict[ir.Node, tuple[ir.Value, ...]] = {}
        self._depends: dict[ir.Value, Depends] = {}
        for graph in all_graphs(model):
            for value in graph.inputs:
                self._depends[value] = self._of_input(value) if graph is model.graph else Depends.ACTIVATIONS
            for node in graph:
                self._add(node)

    def depends(self, value: ir.Value) -> Depends:
        return self._depends.get(value, Depends.NOTHING)

    def is_constant(self, value: ir.Value) -> bool:
        return not self.depends(value)

    def is_stored(self, value: ir.Value) -> bool:
        """Whether the model holds all that the value is computed from, be it overridable or not."""
        return not self.depends(value) & ~Depends.OVERRIDABLE

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self.types.get(value, (None, None))[0] or value.dtype

    def shape(self, value: ir.Value) -> ir.Shape | None:
        shape = self.types.get(value, (None, None))[1]
        return value.shape if shape is None and value.producer() is None else shape

    def rank(self, value: ir.Value) -> int | None:
        shape = self.shape(value)
        return None if shape is None else len(shape)

    def cone(self, *values: ir.Value, ends: Container[ir.Value] = ()) -> list[ir.Node]:
        """The nodes that compute the values, in running order. The walk stops at `ends`."""
        found: set[ir.Node] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            if (node := value.producer()) is not None and node not in found and value not in ends:
                found.add(node)
                pending.extend(self.operands(node))
        return self.ordered(found)

    def computed_from(
        self,
        sources: Iterable[ir.Value],
        nodes: Iterable[ir.Node],
        operands: Callable[[ir.Node], Iterable[ir.Value]] | None = None,
    ) -> set[ir.Value]:
        """The sources, and every value that they reach through `nodes`, which are in running order."""
        reached = set(sources)
        for node in nodes:
            if not reached.isdisjoint((operands or self.operands)(node)):
                reached.update(node.outputs)
        return reached

    def position(self, node: ir.Node) -> int:
        """Its place in the running order."""
        return self._position[node]

    def ordered(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        return sorted(nodes, key=self._position.__getitem__)

    def leaves(self, *values: ir.Value) -> list[ir.Value]:
        """The initializers, Constant outputs and graph inputs that the values are computed from."""
        read = [*values, *(operand for node in self.cone(*values) for operand in self.operands(node))]
        return [
            v for v in dict.fromkeys(read) if (node := v.producer()) is None or node.op_type == "Constant"
        ]

    def operands(self, node: ir.Node) -> Iterator[ir.Value]:
        """The values whose contents a node reads."""
        return iter(self._operands[node]) if node in self._operands else self._read_by(node)

    def _read_by(self, node: ir.Node) -> Iterator[ir.Value]:
        inputs = [value for value in node.inputs if value is not None]
        if node.op_type == "CastLike" and len(inputs) == 2 and self.dtype(inputs[1]) is not None:
            del inputs[1]
        yield from inputs
        for body in bodies(node):
            inner = {body, *body.subgraphs()}
            read = [*body.outputs, *(value for child in body.all_nodes() for value in child.inputs)]
            yield from (value for value in read if value is not None and value.graph not in inner)

    def _add(self, node: ir.Node) -> None:
        self._position[node] = len(self._position)
        self._operands[node] = tuple(self._read_by(node))
        self.graph.add_node(node)
        depends = Depends.ACTIVATIONS if node.op_type in MAYBE_RANDOM else Depends.NOTHING
        for value in self.operands(node):
            depends |= self.depends(value)
            if (producer := value.producer()) is not None:
                self.graph.add_edge(producer, node)
        if Depends.INPUT in depends and node.op_type not in _UNPACKING:
            depends = Depends.ACTIVATIONS
        for value in node.outputs:
            self._depends[value] = depends

    def _of_input(self, value: ir.Value) -> Depends:
        if value.is_initializer():
            return Depends.OVERRIDABLE if self.model.ir_version >= 4 else Depends.NOTHING
        if value.dtype is None or value.shape is None or not value.shape.is_static():
            return Depends.ACTIVATIONS
        if value.dtype in CODE_TYPES:
            return Depends.INPUT | Depends.CODES
        return Depends.INPUT if value.dtype.is_floating_point() else Depends.ACTIVATIONS


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The node of the same graph that reads a value, if nothing else does."""
    uses = list(value.uses())
    if len(uses) != 1 or value.is_graph_output() or uses[0].node.graph is not value.graph:
        return None
    return uses[0].node
