"""The cone of a value (the nodes that compute it) as lazy tensors."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from functools import partial
from weakref import WeakKeyDictionary

import onnx_ir as ir

from matchers.graph.constants import stored_tensor
from matchers.graph.dag import Dag
from matchers.graph.refusals import Refusal
from matchers.lazy import layout
from matchers.lazy.evaluate import BAD_OPERANDS, Evaluator
from matchers.lazy.expr import Array, Expr, Stored, known
from matchers.lazy.lowering import lower_node

# No tensor in a cone may have more elements than the larger of these two allows. The second leaves room
# for 1-bit codes broadcast over a batch of 32.
FREE_ELEMENTS = 1 << 24
ELEMENTS_PER_STORED_BYTE = 256
# A graph input costs nothing to declare, but its samples are allocated.
INPUT_ELEMENTS = 1 << 30

# `constant_array` remembers the constants up to this size, and None for those that cannot be computed.
_REMEMBERED_ELEMENTS = 1 << 14
_REMEMBERED: WeakKeyDictionary[Dag, dict[ir.Value, Stored | None]] = WeakKeyDictionary()


class Cone:
    """`sample` gives stand-in contents for a graph input. The cone ends at the values in `given`."""

    def __init__(
        self,
        dag: Dag,
        value: ir.Value,
        sample: Callable[[ir.Value], Array] | None = None,
        given: Mapping[ir.Value, Stored | None] | None = None,
    ) -> None:
        self.dag = dag
        self.value = value
        given = given or {}
        self.nodes = dag.cone(value, ends=given)
        self.evaluator = Evaluator()
        self.exprs: dict[ir.Value, Expr] = {}
        self._root: Expr | None = None
        self._lowered: dict[ir.Node, tuple[list[Expr], int]] = {}
        self._read = dict.fromkeys([value, *(x for node in self.nodes for x in dag.operands(node))])
        self.leaves = {x: leaf for x in self._read if (leaf := given[x] if x in given else _leaf(x, sample))}
        self.stored_bytes = sum(-(-leaf.size * _bits(leaf.dtype) // 8) for leaf in self.leaves.values())

    def continue_from(self, other: "Cone") -> None:
        """Take over the work on what both cones share, so that the readers of a wide Split do it once."""
        self.leaves = {value: other.leaves.get(value, leaf) for value, leaf in self.leaves.items()}
        self._lowered = {node: other._lowered[node] for node in self.nodes if node in other._lowered}
        leaves = set(self.leaves.values())
        self.evaluator = other.evaluator.keeping(lambda x: x in leaves or x.node in self._lowered)

    def with_leaves(self, leaves: dict[ir.Value, Stored]) -> "Cone":
        """The same nodes on other contents."""
        other = copy(self)
        other.leaves, other.evaluator = leaves, Evaluator()
        other.exprs, other._lowered, other._root = {}, {}, None
        return other

    def lower(self) -> Expr:
        """The value as a lazy tensor. Only shapes and indices are computed on the way."""
        if self._root is None:
            self._root = self._lower_all()
        return self._root

    def _lower_all(self) -> Expr:
        self.exprs.update(self.leaves)
        for leaf, stored in self.leaves.items():
            if stored.fed and stored.size > INPUT_ELEMENTS:
                raise Refusal(
                    "too-large", leaf, f"a graph input of {stored.size:,} elements is too large to sample"
                )
        # Of a node with many outputs, only the few that this cone reads are looked at.
        wanted = {node: [node.outputs[0]] for node in self.nodes if stored_tensor(node.outputs[0]) is None}
        for value in self._read:
            if (producer := value.producer()) in wanted:
                wanted[producer].append(value)
        for node, outputs in wanted.items():
            lowered = self._lower(node)
            if node.op_type not in layout.SEQUENCE_WRITERS:
                self.exprs.update((value, lowered[value.index() or 0]) for value in outputs)
        if self.value not in self.exprs:
            raise Refusal("cannot-evaluate", self.value, "it is not a dense tensor")
        return self.exprs[self.value]

    def _lower(self, node: ir.Node) -> list[Expr]:
        if node not in self._lowered:
            operands = [None if value is None else self.exprs.get(value) for value in node.inputs]
            source = node.inputs[0].producer() if node.inputs and node.inputs[0] is not None else None
            is_sequence = source in self._lowered and source.op_type in layout.SEQUENCE_WRITERS
            items = self._lowered[source][0] if source and is_sequence else None
            try:
                if any(value not in self.exprs for value in list(self.dag.operands(node))[is_sequence:]):
                    raise ValueError("it reads something that is not a dense tensor")
                lowered = lower_node(layout.Call(node, operands, partial(self._now, node)), items, self.dag)
            except BAD_OPERANDS as error:
                message = f"{node.op_type} cannot be computed: {error}"
                raise Refusal("cannot-evaluate", node, message) from error
            self._lowered[node] = lowered, max((expr.size for expr in lowered), default=0)
        lowered, largest = self._lowered[node]
        if largest > (limit := max(FREE_ELEMENTS, ELEMENTS_PER_STORED_BYTE * self.stored_bytes)):
            message = f"{node.op_type} expands {self.stored_bytes:,} stored bytes to {largest:,} elements"
            raise Refusal("too-large", node, f"{message}, past the limit of {limit:,}")
        return lowered

    def _now(self, node: ir.Node, expr: Expr) -> Array:
        if expr.fed:
            raise Refusal(
                "input-layout", node, f"{node.op_type} takes its shape or indices from a graph input"
            )
        return self.evaluator.whole(expr)


def _bits(dtype: ir.DataType) -> int:
    return 8 if dtype.is_string() else dtype.bitwidth


def _leaf(value: ir.Value, sample: Callable[[ir.Value], Array] | None) -> Stored | None:
    if (tensor := stored_tensor(value)) is not None:
        return Stored(tensor.numpy, tensor.shape.numpy(), tensor.dtype, value)
    if sample is None or not value.is_graph_input() or value.shape is None or value.dtype is None:
        return None
    leaf = Stored(partial(sample, value), value.shape.numpy(), value.dtype, value)
    leaf.fed = frozenset({value})
    return leaf


def constant_array(dag: Dag, value: ir.Value, most: int) -> Array | None:
    """A constant of at most `most` elements, however it is spelled. None for anything else."""
    if not dag.is_constant(value):
        return None
    remembered = _REMEMBERED.setdefault(dag, {})
    cone = Cone(dag, value, given=remembered)
    try:
        expr = cone.lower()
    except Refusal:
        remembered[value] = None
        return None
    with suppress(Refusal):
        _remember(cone, remembered)
    with suppress(Refusal):
        return cone.evaluator.whole(expr) if expr.size <= most else None
    return None


def _remember(cone: Cone, remembered: dict[ir.Value, Stored | None]) -> None:
    """Keep the small values that come from small ones, so that a long chain is walked only once."""
    small = {value for value, leaf in cone.leaves.items() if leaf.size <= _REMEMBERED_ELEMENTS}
    for value, expr in cone.exprs.items():
        node = value.producer()
        if node is None or value in cone.leaves or expr.size > _REMEMBERED_ELEMENTS:
            continue
        if small.issuperset(cone.dag.operands(node)):
            small.add(value)
            remembered[value] = Stored(known(cone.evaluator.whole(expr)).read, expr.shape, expr.dtype, value)
