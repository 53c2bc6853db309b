"""What the layer matchers know of a model."""

import heapq
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from matchers.graph.constants import constant_tensor, sole_number
from matchers.graph.dag import Dag
from matchers.graph.ops import CASTS, op_of, operand, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import MOST_NODES, Region
from matchers.lazy.cone import constant_array
from matchers.lazy.expr import Array
from matchers.shapes import sizes
from matchers.shapes.inference import Shapes
from matchers.shapes.sizes import Size

T = TypeVar("T")
Dims = tuple[Size, ...]

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
"""The types in which layers are fused."""


@dataclass(frozen=True)
class Analysis:
    dag: Dag
    exact: Shapes
    ordinary: Shapes
    """Sizes that meet are equal here, as they are in ordinary use. It tells what the axes mean."""
    cautious: bool = False
    """A region is not to grow through a node whose shape is computed, which may do more at unusual sizes."""

    def is_barrier(self, node: ir.Node) -> bool:
        return self.cautious and not all(map(self.dag.is_stored, operands(node)[1:]))

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self.exact.fact(value).dtype

    def dims(self, value: ir.Value) -> Dims | None:
        dims = self.ordinary.fact(value).dims
        return None if dims is None else tuple(size for size in dims if size is not None)

    def known_dims(self, value: ir.Value, at: ir.Node) -> Dims:
        if (dims := self.dims(value)) is None:
            raise Refusal("unknown-shape", at, f"the shape of {value.name!r} cannot be inferred")
        return dims

    def always_alike(self, a: ir.Value, b: ir.Value) -> bool:
        """Whether two values have one type and shape for all inputs, so that neither is ever broadcast."""
        first, second = self.exact.fact(a), self.exact.fact(b)
        return first.dims is not None and first[:2] == second[:2]

    def constant(self, value: ir.Value | None, most: int) -> Array | None:
        """The contents of a constant of at most `most` elements."""
        if value is None:
            return None
        fact = self.exact.fact(value)
        if fact.is_constant:
            return fact.array()
        count = None if fact.dims is None else sizes.product(fact.dims)
        if not isinstance(count, int) or count > most or not self.dag.is_constant(value):
            return None
        tensor = constant_tensor(value)
        return constant_array(self.dag, value, most) if tensor is None else tensor.numpy()

    def scalar(self, value: ir.Value | None) -> float | None:
        return sole_number(self.constant(value, 1))

    def lower_bound(self, node: ir.Node) -> tuple[ir.Value, float] | None:
        """The operand and the number of a Max or a Clip that only keeps a tensor above that number."""
        op, inputs = op_of(node), operands(node)
        if op in ("Max", "Clip") and len(inputs) == 2 and operand(node, 1) is not None:
            for data, bound in (inputs, inputs[::-1])[: 1 + (op == "Max")]:
                if (least := self.scalar(bound)) is not None:
                    return data, least
        return None

    def ints(self, node: ir.Node, index: int, attribute: str = "") -> list[int] | None:
        """A constant list that is an input, or was an attribute in older opsets. Empty if it is left out."""
        if (value := operand(node, index)) is None:
            return list(node.attributes.get_ints(attribute, ()))
        array = self.constant(value, MOST_NODES)
        return None if array is None else np.ravel(array).tolist()

    def cut(self, node: ir.Node | None) -> tuple[int, int] | None:
        """The axis, counted from the end, and the start of a Slice that takes one run of one axis."""
        if node is None or op_of(node) != "Slice" or self.ints(node, 4) not in ([], [1]):
            return None
        starts, axes, dims = self.ints(node, 1), self.ints(node, 3), self.dims(operands(node)[0])
        if not starts or len(starts) != 1 or axes is None or not dims:
            return None
        return (axes or [0])[0] % len(dims) - len(dims), starts[0]

    def reduced_axes(self, node: ir.Node) -> list[int] | None:
        """Of a Reduce operator, counted from the end."""
        axes, dims = self.ints(node, 1, "axes"), self.dims(operands(node)[0])
        if axes is None or not dims or (not axes and node.attributes.get_int("noop_with_empty_axes", 0) != 0):
            return None
        return sorted(axis % len(dims) - len(dims) for axis in axes or range(len(dims)))

    def is_copy(self, node: ir.Node) -> bool:
        """Whether the node gives its first input again, at most in another float type."""
        op = op_of(node)
        if op in CASTS:
            types = [self.dtype(value) for value in (operands(node)[0], node.outputs[0])]
            return all(dtype in (*FLOATS, ir.DataType.DOUBLE) for dtype in types)
        return op == "Identity" or (
            op == "Dropout" and (len(node.inputs) < 3 or self.scalar(node.inputs[2]) == 0)
        )

    def ancestors(self, value: ir.Value, through: Callable[[ir.Node], bool], depth: int) -> list[ir.Value]:
        """The value, and those that it is computed from by such nodes of its own graph.

        The earliest come first.
        """
        found, fringe = {value: None}, [value]
        for _ in range(depth):
            nodes = [x.producer() for x in fringe if x.graph is value.graph]
            read = (x for node in nodes if node is not None and through(node) for x in operands(node))
            fringe = [x for x in dict.fromkeys(read) if x not in found and self.is_activation(x)]
            found.update(dict.fromkeys(fringe))
        return sorted(found, key=self.position)

    def is_activation(self, value: ir.Value) -> bool:
        dtype = self.dtype(value)
        return dtype is not None and dtype.is_floating_point() and not self.dag.is_stored(value)

    def position(self, value: ir.Value) -> int:
        producer = value.producer()
        return -1 if producer is None else self.dag.position(producer)

    def sweep(
        self,
        graph: ir.Graph | None,
        start: ir.Value,
        meaning: T,
        step: Callable[[ir.Node, Mapping[ir.Value, T]], Sequence[T] | None],
    ) -> dict[ir.Value, T]:
        """What the values after `start` mean, in running order, as far as `step` can tell."""
        known, seen = {start: meaning}, set[ir.Node]()
        queue: list[tuple[int, ir.Node]] = []

        def reach(values: Iterable[ir.Value]) -> None:
            # Replacements that are written but not yet in use read these values too. The DAG lacks them.
            for node in (node for value in values for node in value.consumers() if node in self.dag.graph):
                if node not in seen and node.graph is graph and len(seen) < MOST_NODES:
                    seen.add(node)
                    heapq.heappush(queue, (self.dag.position(node), node))

        reach([start])
        while queue:
            _, node = heapq.heappop(queue)
            if (results := step(node, known)) is not None:
                known.update(zip(node.outputs, results, strict=False))
                reach(node.outputs[: len(results)])
        return known

    def region(self, known: Iterable[ir.Value], start: ir.Value, output: ir.Value) -> Region:
        """The part of a sweep from `start` that gives one of its values."""
        nodes = (node for value in known if value is not start and (node := value.producer()) is not None)
        return Region.of(self.dag, nodes, [output])


def behind(value: ir.Value, ops: Container[str], most: int = MOST_NODES) -> ir.Value:
    """The value from before at most so many of these operators, following their first inputs."""
    while most and (node := value.producer()) is not None and op_of(node) in ops:
        value, most = operands(node)[0], most - 1
    return value


def escaped(value: ir.Value) -> Refusal:
    node = value.producer()
    assert node is not None
    how = "is also an output of its graph" if value.is_graph_output() else "is also read by another node"
    return Refusal("read-outside", node, f"{value.name!r}, which a fused node would not compute, {how}")
