"""Walks away from a recurrence with named axes, out of its Scan too, and notes the nodes that it passes."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import ARITHMETIC, COPIES, RESHAPES, SCATTERS, op_of, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region, reads_only_shape
from matchers.layers.activation.curves import OPERATORS, Curve, grid
from matchers.layers.analysis import Analysis
from matchers.layers.attention.scores import factor_of
from matchers.layers.named_axes import (
    Atom,
    Axis,
    NamedTensor,
    broadcast,
    flat,
    same_view,
    step_back,
    step_forward,
)
from matchers.layers.norm.match import Norm, is_anchor, match_norm
from matchers.layers.norm.moments import Divisor
from matchers.lazy.expr import Array

_LONGEST = 24
# Mamba-2's exports spread the rates of decay over a whole state.
_LARGEST_CONSTANT = 1 << 23
_NORMS = frozenset({"LpNormalization", "RMSNormalization", "SimplifiedLayerNormalization"})
_IN_A_NORM = ARITHMETIC | COPIES | RESHAPES | {"Pow", "Abs", "Sqrt", "Reciprocal", "Max", "Clip", "Expand"}


class Fused(NamedTuple):
    """What one node of a layer operator computes, if it is of that kind."""

    norm: Callable[[ir.Node], Norm | None]
    curve: Callable[[ir.Node], Curve | None]
    """Of its first input. A second one is multiplied on."""


class Scaled(NamedTuple):
    """A product. Without a tensor it is constant."""

    tensor: NamedTensor | None
    factor: float = 1.0
    constants: tuple[NamedTensor, ...] = ()


@dataclass(frozen=True)
class Paths:
    analysis: Analysis
    fused: Fused
    claimed: Container[ir.Value]
    anchor: ir.Node
    scan: ir.Node | None = None
    """The one whose body holds the anchor, if the walks may leave that. It carries one state."""
    tokens: Axis = ()
    passed: set[ir.Node] = field(default_factory=set)
    arrays: dict[ir.Value, Array] = field(default_factory=dict)
    """The constants that were read."""

    @property
    def graph(self) -> ir.Graph | None:
        """Where the fused node goes."""
        return (self.scan or self.anchor).graph

    def producer(self, value: ir.Value) -> ir.Node | None:
        node = value.producer()
        if node is None or value in self.claimed or node.graph not in (self.graph, self.anchor.graph):
            return None
        self.passed.add(node)
        return node

    def readers(self, value: ir.Value) -> list[ir.Node]:
        known = self.analysis.dag.graph
        return [node for node in value.consumers() if node in known and not reads_only_shape(node)]

    def back(self, tensor: NamedTensor) -> list[NamedTensor]:
        """The tensor, and those from which its elements are moved or repeated."""
        places = [tensor]
        while len(places) < _LONGEST and (earlier := self._before(places[-1])) is not None:
            places.append(earlier)
        return places

    def source(self, tensor: NamedTensor) -> NamedTensor:
        return self.back(tensor)[-1]

    def same(self, a: NamedTensor, b: NamedTensor) -> bool:
        a, b = self.source(a), self.source(b)
        return a.value is b.value and same_view(a.view, b.view)

    def inputs(self, tensor: NamedTensor, *ops: str) -> list[NamedTensor]:
        """The operands of the elementwise node behind a tensor, if that is one of `ops`."""
        source = self.source(tensor)
        node = self.producer(source.value)
        return self.named(node, source) if node is not None and op_of(node) in ops else []

    def named(self, node: ir.Node, result: NamedTensor) -> list[NamedTensor]:
        """The operands of an elementwise node whose result has that view."""
        views = [(value, broadcast(result.view, self.analysis.dims(value))) for value in operands(node)]
        found = [NamedTensor(value, view) for value, view in views if view is not None]
        return found if len(found) == len(views) else []

    def onward(self, tensor: NamedTensor) -> Iterator[NamedTensor]:
        """The tensors that hold the same elements, one node further."""
        if self.scan is not None and (body := self.anchor.graph) is not None:
            for index in (index for index, value in enumerate(body.outputs) if value is tensor.value):
                self.passed.add(self.scan)
                yield self._stacked(self.scan.outputs[index], tensor, "scan_output_axes", index)
        for node in self.readers(tensor.value):
            if node.graph is not tensor.value.graph or self.analysis.is_barrier(node):
                continue
            if (later := step_forward(self.analysis, tensor, node) or self._filled(tensor, node)) is not None:
                self.passed.add(node)
                yield later

    def copies(self, tensor: NamedTensor) -> list[NamedTensor]:
        """The tensor, and all to which its elements are moved."""
        found = [tensor]
        for each in found:
            found += self.onward(each) if len(found) < _LONGEST else ()
        return found

    def constant(self, tensor: NamedTensor) -> NamedTensor | None:
        source = self.source(tensor)
        if (array := self.analysis.constant(source.value, _LARGEST_CONSTANT)) is None:
            return None
        self.arrays[source.value] = array
        return source

    def varying(self, constant: NamedTensor) -> list[Atom]:
        """The atoms along which a constant changes."""
        array = self._by_atoms(constant)
        return [atom for axis, atom in enumerate(constant.atoms) if (array != array.take([0], axis)).any()]

    def row(self, product: Scaled, *axes: Axis) -> Array:
        """The constants of a product along these axes, which are all that they vary along."""
        wanted = flat(*axes)
        total = np.full([int(atom.size) for atom in wanted], product.factor)
        for constant in product.constants:
            atoms = constant.atoms
            array = self._by_atoms(constant)[tuple(slice(None) if x in wanted else 0 for x in atoms)]
            array = np.transpose(array, np.argsort([wanted.index(x) for x in atoms if x in wanted]))
            total = total * array.reshape([int(atom.size) if atom in atoms else 1 for atom in wanted])
        return np.ravel(total).astype(np.float32)

    def scaled(self, tensor: NamedTensor, *, rows: bool = False) -> Scaled:
        """Takes numbers off a tensor, and with `rows` other constants too. It stops at a norm."""
        factor, constants = 1.0, list[NamedTensor]()
        for _ in range(_LONGEST):
            if rows and (constant := self.constant(tensor)) is not None:
                return Scaled(None, factor, (*constants, constant))
            source = self.source(tensor)
            if (node := self.producer(source.value)) is None or self.norm_before(tensor):
                break
            if (found := factor_of(self.analysis, node)) is not None:
                tensor, factor = source._replace(value=found[0]), factor * found[1]
            elif rows and (found_row := self.with_constant(tensor, "Mul")) is not None:
                tensor = found_row[0]
                constants.append(found_row[1])
            else:
                break
        return Scaled(tensor, factor, tuple(constants))

    def with_constant(self, tensor: NamedTensor, op: str) -> tuple[NamedTensor, NamedTensor] | None:
        """The other operand and the constant one of such a node behind a tensor."""
        pair = self.inputs(tensor, op)
        for other, each in (pair, pair[::-1]) if len(pair) == 2 else ():
            if (constant := self.constant(each)) is not None:
                return other, constant
        return None

    def argument(self, tensor: NamedTensor, curve: Callable[[Array], Array]) -> NamedTensor | None:
        """The x of which a tensor is that function, however it is spelled."""
        analysis, source = self.analysis, self.source(tensor)
        fringe, nodes = {source.value}, list[ir.Node]()
        while fringe and len(nodes) < _LONGEST:
            node = self.producer(latest := max(fringe, key=analysis.position))
            if node is None or self._function(node) is None:
                break
            nodes.insert(0, node)
            read = operands(node)[:1] if analysis.is_copy(node) else operands(node)
            fringe = (fringe - {latest}) | {value for value in read if analysis.scalar(value) is None}
            for x in fringe if len(fringe) == 1 else ():
                if analysis.dims(x) == analysis.dims(source.value) and self._computes(nodes, x, curve):
                    return source._replace(value=x)
        return None

    def norm_before(self, tensor: NamedTensor) -> tuple[Norm, NamedTensor] | None:
        """The norm that gives a tensor's elements, and its input."""
        for place in self.back(tensor):
            if self.producer(place.value) is not None:
                earlier = self.analysis.ancestors(place.value, lambda node: op_of(node) in _IN_A_NORM, 10)
                for norm in self._norms([node for x in earlier if (node := x.producer()) is not None]):
                    if norm.region.outputs[0] is place.value:
                        self.passed.update(norm.region.nodes)
                        return norm, place._replace(value=norm.x)
        return None

    def norm_after(self, value: ir.Value) -> Norm | None:
        """The norm that alone reads a value."""
        nodes = fringe = self.readers(value)
        for _ in range(3):
            fringe = [
                x for node in fringe if op_of(node) in _IN_A_NORM for x in self.readers(node.outputs[0])
            ]
            nodes = [*nodes, *fringe]
        for norm in self._norms(nodes):
            if norm.x is value and set(self.readers(value)) <= set(norm.region.nodes):
                self.passed.update(norm.region.nodes)
                return norm
        return None

    def _norms(self, nodes: Sequence[ir.Node]) -> Iterator[Norm]:
        analysis = self.analysis
        for node in dict.fromkeys(nodes):
            if (norm := self.fused.norm(node)) is not None:
                yield norm
            elif op_of(node) in _NORMS:
                yield from self._standard_norm(node)
            elif is_anchor(analysis, node):
                with suppress(Refusal):
                    yield match_norm(analysis, node)

    def _standard_norm(self, node: ir.Node) -> Iterator[Norm]:
        """One that was not converted. Its gain may span several axes, as that of a norm in groups does."""
        attrs, dims = node.attributes, self.analysis.dims(x := operands(node)[0]) or (None,)
        if attrs.get_int("axis", -1) not in (-1, len(dims) - 1) or not isinstance(size := dims[-1], int):
            return
        region = Region([node], node.outputs[:1])
        if op_of(node) == "LpNormalization":
            if attrs.get_int("p", 2) == 2:
                yield Norm(region, x, Divisor(False), np.full(size, size**-0.5), None)
            return
        gain = self.analysis.constant(node.inputs[1], _LARGEST_CONSTANT)
        if gain is not None and gain.shape == dims[-gain.ndim :]:
            yield Norm(region, x, Divisor(False, attrs.get_float("epsilon", 1e-5)), gain.ravel(), None)

    def _function(self, node: ir.Node) -> Callable[..., Array] | None:
        if self.analysis.is_copy(node):
            return OPERATORS["Identity"]
        if len(node.inputs) == 1 and (curve := self.fused.curve(node)) is not None:
            return curve.__call__
        return None if node.attributes else OPERATORS.get(op_of(node))

    def _computes(self, nodes: Sequence[ir.Node], x: ir.Value, curve: Callable[[Array], Array]) -> bool:
        read = (value for node in nodes for value in operands(node))
        numbers = {value: number for value in read if (number := self.analysis.scalar(value)) is not None}
        points = grid(ir.DataType.FLOAT, list(numbers.values()))
        known = {value: np.asarray(number) for value, number in numbers.items()} | {x: points}
        with np.errstate(all="ignore"):
            for node in nodes:
                function = self._function(node)
                assert function is not None
                known[node.outputs[0]] = y = function(*(value and known.get(value) for value in node.inputs))
            # Far out, a spelling such as log(1 + exp(x)) overflows, and has no value to keep.
            lost = ~np.isfinite(y) & (np.abs(points) > 700)
            return bool((np.isclose(y, curve(points), rtol=2e-6, atol=1e-8) | lost).all())

    def _by_atoms(self, constant: NamedTensor) -> Array:
        return self.arrays[constant.value].reshape([int(atom.size) for atom in constant.atoms])

    def _before(self, tensor: NamedTensor) -> NamedTensor | None:
        analysis, body = self.analysis, self.anchor.graph
        if self.scan is not None and body is not None and tensor.value in body.inputs:
            index = list(body.inputs).index(tensor.value)
            return self._stacked(operands(self.scan)[index], tensor, "scan_input_axes", index)
        if (node := self.producer(tensor.value)) is None or analysis.is_barrier(node):
            return None
        if op_of(node) == "Gather" and analysis.dims(operands(node)[1]) == ():
            # The only token of a loop that the export has unrolled.
            axis, dims = node.attributes.get_int("axis", 0), analysis.dims(x := operands(node)[0])
            if not dims or dims[axis] != 1 or analysis.scalar(node.inputs[1]) is None:
                return None
            return NamedTensor(x, [*tensor.view[: axis % len(dims)], (), *tensor.view[axis % len(dims) :]])
        return step_back(analysis, tensor)

    def _filled(self, tensor: NamedTensor, node: ir.Node) -> NamedTensor | None:
        """Such a loop writes its result into a tensor that has room for one token."""
        if op_of(node) not in SCATTERS - {"TensorScatter"} or node.inputs[2] is not tensor.value:
            return None
        data, indices, updates = map(self.analysis.dims, operands(node))
        if not data or data != updates or node.attributes.get_string("reduction", "none") != "none":
            return None
        is_whole = op_of(node) == "ScatterElements" or indices == (1, 1)
        if not is_whole or data[node.attributes.get_int("axis", 0)] != 1:
            return None
        places = NamedTensor(operands(node)[1], tensor.view if indices == updates else [(), ()])
        return tensor._replace(value=node.outputs[0]) if self.constant(places) else None

    def _stacked(self, value: ir.Value, tensor: NamedTensor, attribute: str, index: int) -> NamedTensor:
        """Outside the Scan, everything but the state has an axis of tokens."""
        assert self.scan is not None
        if not index:
            return NamedTensor(value, tensor.view)
        axes = self.scan.attributes.get_ints(attribute, ())
        axis = axes[index - 1] % (len(tensor.view) + 1) if index <= len(axes) else 0
        return NamedTensor(value, [*tensor.view[:axis], self.tokens, *tensor.view[axis:]])
