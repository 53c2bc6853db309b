"""Runs a block on given ids, with terms in the place of the tokens' rows and of the router's weights.

The arithmetic on ids is done with numbers, however it is spelled. Each row of a result then says which
functions of which tokens it adds up, with which weights. No matrix is read, so the widths cost nothing.
"""

import heapq
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf, prod

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import ARITHMETIC, CASTS, COPIES, GATHERS, MEASURES, MOVES, op_of, operands
from matchers.graph.refusals import Refusal
from matchers.layers.activation.curves import OPERATORS, Curve
from matchers.layers.analysis import Analysis
from matchers.layers.experts import numbers, tensors
from matchers.layers.experts.routers import FusedNodes, LowBit, Router
from matchers.layers.experts.tensors import Operands, Tensor
from matchers.layers.experts.terms import Function, Part, Stored, Sum, Untraceable, Weight
from matchers.layers.open_sizes import Assignment, number
from matchers.lazy.evaluate import BAD_OPERANDS
from matchers.lazy.expr import Array, Shape
from matchers.shapes.inference import Shapes

_SCATTERS = frozenset({"ScatterElements", "ScatterND"})
_PREPARES = MOVES | COPIES | {"ConstantOfShape", "Range"}
"""An operand that these give is followed back, at most so many steps."""
_MOST_PREPARED = 8
_LARGEST_CONSTANT = 1 << 20
_BLANKS = {"Softmax": -inf, "Div": 0.0}
"""The element of the first operand that gives 0, wherever the result is a number at all."""
_MATMUL = "...mk,...kn->...mn"


@dataclass(frozen=True)
class Block:
    """What the traces of one block share."""

    analysis: Analysis
    fused: FusedNodes
    router: Router
    x: ir.Value
    inputs: dict[tuple[ir.Value, bool], Function] = field(default_factory=dict)
    """The rows of x, and those that are only added to the result."""
    constants: dict[ir.Value, Array | None] = field(default_factory=dict)


class Unsized(Exception):
    """A size has no number in this trace."""


class Trace:
    def __init__(self, block: Block, shapes: Shapes, sizes: Assignment) -> None:
        self._block, self._analysis, self._shapes, self._sizes = block, block.analysis, shapes, sizes
        self.known: dict[ir.Value, Tensor] = {}
        self.routed: set[ir.Value] = set()
        """The values that depend on the ids."""
        self._weighted: set[ir.Value] = set()
        self.reads: dict[ir.Node, list[ir.Value]] = {}
        """For each node that was run, the operands whose elements it took from `known`."""
        self.obstacles: list[Refusal] = []

    def shape(self, value: ir.Value) -> Shape:
        if (tensor := self.known.get(value)) is not None:
            return tensor.shape
        return self._numbers(self._shapes.fact(value).dims)

    def start(self, ids: Array) -> None:
        router, x = self._block.router, self._block.x
        dtype = (self._analysis.dtype(router.ids) or ir.DataType.INT64).numpy()
        self.known[router.ids] = Tensor(ids.astype(dtype).reshape(self.shape(router.ids)))
        self.known[x] = self._rows(x, is_added=False)
        self.routed.add(router.ids)

    def sweep(self, but: Container[ir.Node]) -> None:
        """Runs all that can be run after the ids and the rows."""
        dag, graph, seen = self._analysis.dag, self._block.router.anchor.graph, set[ir.Node]()
        queue: list[tuple[int, ir.Node]] = []

        def reach(values: Iterable[ir.Value]) -> None:
            for node in (node for value in values for node in value.consumers() if node in dag.graph):
                if node not in seen and node not in but and node.graph is graph:
                    seen.add(node)
                    heapq.heappush(queue, (dag.position(node), node))

        reach(list(self.known))
        while queue:
            _, node = heapq.heappop(queue)
            try:
                self._run(node, _MOST_PREPARED)
                if op_of(node) not in MEASURES or node.inputs[0] in self.routed:
                    reach(node.outputs)
            except (Untraceable, Unsized, *BAD_OPERANDS) as error:
                if any(_has_features(self.known.get(x)) for x in operands(node)):
                    self.obstacles.append(obstacle(node, error))

    def replay(self, nodes: Sequence[ir.Node]) -> None:
        """Runs some of the nodes of another trace. Raises one of BAD_OPERANDS where a runtime fails too."""
        for node in nodes:
            try:
                self._run(node, 0)
            except (Untraceable, TypeError, AttributeError) as error:
                raise obstacle(node, error) from None

    def _numbers(self, sizes: Iterable[object] | None) -> Shape:
        found = [None] if sizes is None else [number(size, self._sizes) for size in sizes]
        if None in found:
            raise Unsized
        return tuple(size or 0 for size in found)

    def _rows(self, value: ir.Value, *, is_added: bool) -> Tensor:
        shape = self.shape(value)
        function = self._block.inputs.setdefault((value, is_added), Function("input", (value,), shape[-1]))
        return Tensor.rows(function, shape)

    def _constant(self, value: ir.Value) -> Array | None:
        if value not in (constants := self._block.constants):
            constants[value] = self._analysis.constant(value, _LARGEST_CONSTANT)
        return constants[value]

    def _run(self, node: ir.Node, depth: int) -> None:
        op, read = op_of(node), list[ir.Value]()
        with np.errstate(all="ignore"):
            if op in MEASURES:
                shape = self.shape(operands(node)[0])
                span = slice(node.attributes.get_int("start", 0), node.attributes.get_int("end"))
                results = [Tensor(np.array(shape[span] if op == "Shape" else prod(shape), np.int64))]
                read += (x for x in operands(node) if x in self.known)
            elif (normalized := self._normalized(node)) is not None:
                results, read = [normalized], operands(node)[:1]
            else:
                results = list(self._compute(node, self._operands(node, depth, read)))
        self.reads[node] = read
        self.known.update(zip(node.outputs, results, strict=True))
        for marked in (self.routed, self._weighted):
            marked.update(() if op in MEASURES or marked.isdisjoint(read) else node.outputs)

    def _operands(self, node: ir.Node, depth: int, read: list[ir.Value]) -> Operands:
        op, low_bit = op_of(node), self._block.fused.product(node)
        values = [node.inputs[0], low_bit.picks] if low_bit else node.inputs[: 1 if op in CASTS else None]
        is_constant = self._analysis.dag.is_constant
        varying = {x: self._varying(x, depth) for x in values if x is not None and not is_constant(x)}
        has_rows = any(map(_has_features, varying.values()))
        is_summing = op in _SCATTERS | {"Add", "Sum"} and any(
            x in self._weighted and _has_features(tensor) for x, tensor in varying.items()
        )

        def tensor(place: int, value: ir.Value) -> Tensor:
            if value not in varying:
                return self._stored(op, place, value, has_rows=has_rows)
            found = varying[value]
            if is_summing and value not in self.routed and (found is None or found.has_terms):
                return self._rows(value, is_added=True)
            if found is None:
                raise Untraceable(f"reads {value.name!r}, which is neither the tokens, nor ids, nor weights")
            read.append(value)
            return found

        return [None if value is None else tensor(place, value) for place, value in enumerate(values)]

    def _varying(self, value: ir.Value, depth: int) -> Tensor | None:
        """What comes from elsewhere may be sizes, or the router's weights."""
        if value in self.known:
            return self.known[value]
        node, fact, router = value.producer(), self._shapes.fact(value), self._block.router
        if fact.dtype is None:
            return None
        if fact.dtype.is_integer() and fact.items is not None and None not in fact.items:
            items = np.array(self._numbers(fact.items), fact.dtype.numpy())
            return self.known.setdefault(value, Tensor(items.reshape(self.shape(value))))
        prepares = _PREPARES | MEASURES | (ARITHMETIC if fact.dtype.is_integer() else set())
        if depth and node is not None and op_of(node) in prepares and node.graph is router.anchor.graph:
            with suppress(Untraceable, Unsized, *BAD_OPERANDS):
                self._run(node, depth - 1)
                return self.known[value]
        if not fact.dtype.is_floating_point() or not router.may_weigh(self._analysis, value):
            return None
        self._weighted.add(value)
        return self.known.setdefault(value, self._weights(value))

    def _weights(self, value: ir.Value) -> Tensor:
        return Tensor.of(self.shape(value), 0, lambda place: Sum((Part(Weight(value, place)),)))

    def _normalized(self, node: ir.Node) -> Tensor | None:
        """A router may normalize after it has blanked the other experts. Those keep the weight 0."""
        blank = _BLANKS.get(op_of(node))
        scores = None if blank is None else self.known.get(operands(node)[0])
        if scores is None or scores.features or not scores.has_terms:
            return None
        is_blank, result = np.asarray(scores.array == blank, bool), node.outputs[0]
        if (is_blank.size and not is_blank.any()) or self.shape(result) != scores.shape:
            return None
        return Tensor(np.where(is_blank, 0.0, self._weights(result).array))

    def _stored(self, op: str, place: int, value: ir.Value, *, has_rows: bool) -> Tensor:
        """A constant is matrices, biases or plain numbers, by the use that is made of it."""
        dtype, shape = self._analysis.dtype(value), self.shape(value)
        if dtype is not None and dtype.is_floating_point():
            if has_rows and op in ("MatMul", "Einsum", "Gemm") and place < 2:
                return Tensor.stored(value, shape, 2)
            if op in ("Gather", "GatherND") and len(shape) > 1:
                return Tensor.stored(value, shape, 1 if len(shape) == 2 or shape[-2] == 1 else 2)
        array = self._constant(value)
        if has_rows and op in ("Add", "Sum", "Gemm") and prod(shape) > 1 and (array is None or array.any()):
            return Tensor.stored(value, shape, 1)
        if array is None:
            raise Untraceable(f"reads {value.name!r}, which is too large to follow")
        return Tensor(array)

    def _compute(self, node: ir.Node, given: Operands) -> Sequence[Tensor]:
        op, dag, fused = op_of(node), self._analysis.dag, self._block.fused
        first, second, *_ = *given, None
        if first is None:
            raise Untraceable("has no place in a block of experts")
        if low_bit := fused.product(node):
            return [tensors.contracted(_MATMUL, first, _matrices(y, low_bit, second)) for y in node.outputs]
        if op in ("MatMul", "Einsum", "Gemm") and second is not None:
            return [_product(node, first, second, given[2:])]
        if not any(each and each.has_terms for each in given):
            if op == "CastLike" and (dtype := self._analysis.dtype(node.outputs[0])):
                return [Tensor(first.array.astype(dtype.numpy()))]
            if node.domain:
                raise Untraceable("has no place in a block of experts")
            return [Tensor(x) for x in numbers.run(node, tensors.arrays_of(given), dag)]
        if activation := fused.activation(node):
            return [_activated(*activation, first, second)]
        if self._analysis.is_copy(node):
            return [first]
        if op in MOVES | GATHERS | _SCATTERS:
            return tensors.moved(node, given, dag)
        if op == "ReduceSum":
            return [tensors.summed(node, first, tensors.arrays_of([second])[0], dag)]
        if op in OPERATORS and op not in COPIES | {"Dropout"} and not node.attributes:
            if op != "Where" and not any(map(_has_features, given)) and not all(map(_is_mask, given)):
                raise Untraceable("gives the weights factors of their own, and so belongs to the router")
            return [tensors.elementwise(op, given)]
        raise Untraceable("has no place in a block of experts")


def _has_features(tensor: Tensor | None) -> bool:
    return tensor is not None and bool(tensor.features)


def _is_mask(tensor: Tensor | None) -> bool:
    """Or no tensor of numbers at all."""
    return (
        not tensor or tensor.has_terms or not tensor.array.ndim or bool(np.isin(tensor.array, (0, 1)).all())
    )


def obstacle(node: ir.Node, error: Exception) -> Refusal:
    if isinstance(error, Unsized):
        return Refusal("unknown-shape", node, "the shapes around it cannot be inferred")
    does = str(error) if isinstance(error, Untraceable) else "cannot be followed for every routing"
    return Refusal("other-operator", node, f"its {node.op_type} {does}")


def _matrices(y: ir.Value, low_bit: LowBit, picks: Tensor | None) -> Tensor:
    count, shape = low_bit.matrices, (low_bit.k, low_bit.widths[y.index() or 0])
    stack = Tensor.of((count, *shape), 2, lambda index: Stored(y, index, shape, low_bit.has_bias))
    return replace(stack, array=stack.array[0 if picks is None else picks.array])


def _product(node: ir.Node, a: Tensor, b: Tensor, more: Operands) -> Tensor:
    attrs: Mapping[str, ir.Attr] = node.attributes
    given = {name: attr.value for name, attr in attrs.items()}
    if given.get("alpha", 1) != 1 or given.get("beta", 1) != 1 or (node.op_type == "Einsum" and more):
        raise Untraceable("has a further factor")
    left, right = "km" if given.get("transA") else "mk", "nk" if given.get("transB") else "kn"
    result = tensors.contracted(given.get("equation", f"...{left},...{right}->...mn"), a, b)
    return tensors.elementwise("Add", [result, *filter(None, more)])


def _activated(curve: Curve, halves: int, gate: Tensor, up: Tensor | None) -> Tensor:
    if halves:
        if [axis for axis, _ in gate.features] != [-1]:
            raise Untraceable("works across the tokens")
        width = gate.shape[-1]
        cuts = [tensors.columns(gate, some) for some in (range(width // 2), range(width // 2, width))]
        gate, up = cuts[halves - 1], cuts[2 - halves]
    return tensors.elementwise("Mul", [tensors.elementwise(curve, [gate]), *filter(None, [up])])
