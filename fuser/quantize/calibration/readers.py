"""The places where a model reads a float matrix, as calibration sees them.

In a copy of the model, each takes its matrix from a value that is fed, and shows what it multiplies.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Editor
from fuser.kernels.layers import gated
from fuser.layers.experts import operator as experts
from fuser.layers.experts.matrices import Matrices
from fuser.layers.experts.stacks import Stack
from fuser.layers.experts.stock import reading
from fuser.operators.layer import Layer
from fuser.quantize.reference import as_read, place_of
from fuser.registry import ordinary_shapes
from fuser.weights.writing import follow_links, rows_for
from matchers.graph.scopes import all_graphs, all_nodes
from matchers.lazy.expr import Array, Shape
from matchers.shapes.inference import Shapes
from matchers.weights.consumers.use import Site, Use


class Copy:
    """Of a model, sharing its tensors."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model.clone()
        self.editor = Editor(self.model)
        self.nodes = dict(zip(all_nodes(model), all_nodes(self.model), strict=True))
        self.values = dict(zip(_values(model), _values(self.model), strict=True))

    @cached_property
    def shapes(self) -> Shapes:
        return ordinary_shapes(self.model)


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in all_graphs(model):
        yield from (*graph.inputs, *graph.initializers.values(), *(y for x in graph for y in x.outputs))


@dataclass(frozen=True, eq=False)
class Reader(ABC):
    node: ir.Node
    index: int
    shape: Shape
    """Of the value that it is fed."""
    is_routed: bool
    """A router picks its rows, so two models do not give it the same ones."""

    @property
    @abstractmethod
    def source(self) -> Hashable | None:
        """Equal for readers that multiply the same rows. None for a lookup, which multiplies none."""

    @abstractmethod
    def wire(self, copy: Copy, fed: ir.Value) -> Sequence[ir.Value]:
        """Gives the values that `rows` needs."""

    @abstractmethod
    def arranged(self, matrix: Array) -> Array:
        """What to feed for these [n, k] values."""

    @abstractmethod
    def rows(self, seen: Sequence[Sequence[Array]]) -> Iterator[Iterator[Array]]:
        """For each matrix of its stack, or its only one: the [rows, k] that each sample has for it."""


@dataclass(frozen=True, eq=False)
class ProductReader(Reader):
    """Or a lookup."""

    site: Site
    use: Use

    @property
    def source(self) -> Hashable | None:
        use = self.use
        is_plain = not (use.before or use.windows or use.stack)
        return None if use.kind == "gather" else use.input if is_plain else self

    def wire(self, copy: Copy, fed: ir.Value) -> Sequence[ir.Value]:
        node, index, picker = place_of(self.site)
        patch, use = copy.editor.at(copy.nodes[self.node]), self.use
        if picker is not None:
            gather = copy.nodes[picker]
            fed = patch.op(gather.op_type, fed, gather.inputs[1])
        copy.nodes[node].replace_input_with(index, fed)
        if self.source is None:
            return ()
        seen = [rows_for(patch, copy.values[use.input], use)]
        if use.stack and isinstance(use.stack.picks, ir.Value):
            seen.append(follow_links(patch, copy.values[use.stack.picks], use.stack.links))
        return [patch.op("Identity", value) for value in seen]

    def arranged(self, matrix: Array) -> Array:
        return as_read(matrix, self.use, self.shape)

    def rows(self, seen: Sequence[Sequence[Array]]) -> Iterator[Iterator[Array]]:
        if (stack := self.use.stack) is None:
            yield (x.reshape(-1, x.shape[-1]) for (x,) in seen)
            return
        if not isinstance(stack.picks, ir.Value):
            seen = [(x, np.arange(stack.count).reshape(stack.picks)) for (x,) in seen]
        for number in range(stack.count):
            yield (_picked(x, picks % stack.count == number) for x, picks in seen)


def _picked(x: Array, is_picked: Array) -> Array:
    """The axes of `is_picked` broadcast against all but the last two of `x`."""
    batch = np.broadcast_shapes(x.shape[:-2], is_picked.shape)
    rows: Array = np.broadcast_to(x, batch + x.shape[-2:])[np.broadcast_to(is_picked, batch)]
    return rows.reshape(-1, x.shape[-1])


@dataclass(frozen=True, eq=False)
class BlockReader(Reader):
    """A node that runs a whole block of experts: a MoE, or ours."""

    matrices: Matrices
    mlps: experts.Mlps
    is_down: bool

    @property
    def source(self) -> Hashable:
        return self.node, self.is_down

    def wire(self, copy: Copy, fed: ir.Value) -> Sequence[ir.Value]:
        node = copy.nodes[self.node]
        layer = Layer(node, copy.editor.at(node), copy.shapes)
        ids, _ = reading.route(layer, self.matrices.count, None)
        node.replace_input_with(self.index, fed)
        return [layer.patch.op("Identity", value) for value in (layer.input(0), ids)]

    def arranged(self, matrix: Array) -> Array:
        if self.node.domain != DOMAIN:
            return matrix.reshape(self.shape)
        count, n, k = self.matrices.count, self.matrices.n, self.matrices.k
        floats = Matrices.of_floats(lambda: matrix, count, n, k)
        return Stack(count, n, k).tensor(floats, ir.DataType.from_numpy(matrix.dtype)).numpy()

    def rows(self, seen: Sequence[Sequence[Array]]) -> Iterator[Iterator[Array]]:
        flat = [(x.reshape(-1, x.shape[-1]), ids.reshape(-1, ids.shape[-1])) for x, ids in seen]
        stacks = list(filter(None, (self.mlps.gate, self.mlps.up))) if self.is_down else []
        matrices, gating = [each.floats() for each in stacks], self.mlps.gating._asdict()
        curve = gating.pop("curve")
        for number in range(self.matrices.count):
            rows = np.concatenate([x[(ids == number).any(axis=1)] for x, ids in flat], dtype=np.float32)
            if self.is_down:
                biases = (0 if each.bias is None else each.bias[number] for each in stacks)
                products = (rows @ next(each).T + bias for each, bias in zip(matrices, biases, strict=True))
                rows = gated(*products, function=curve.name, alpha=float(curve.alpha), **gating)
            yield iter([rows])
