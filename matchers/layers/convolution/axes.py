"""Follows a convolution's batch, tokens and channels through the nodes that only move or cut them."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import RESHAPES, op_of, operands
from matchers.layers.analysis import Analysis
from matchers.shapes import sizes
from matchers.shapes.moves import TO_THE_END, slice_bounds
from matchers.shapes.sizes import Dim, Size

ROWS = "btc"
"""The layout in which products give and take tokens."""
STATES = ("bct", ROWS)
"""Those that a state may have."""


@dataclass(frozen=True)
class Placed:
    """A tensor that a walk has reached."""

    value: ir.Value
    axes: str
    """A letter for each axis: batch, tokens or channels. That of an axis of length 1 means nothing."""
    nodes: tuple[ir.Node, ...] = ()
    """Those that the walk has passed."""
    start: int = 0
    """The first of the channels that the walk began with."""

    def then(self, node: ir.Node, value: ir.Value) -> "Placed":
        return replace(self, value=value, nodes=(*self.nodes, node))


@dataclass(frozen=True)
class Walker:
    analysis: Analysis
    graph: ir.Graph | None
    claimed: Container[ir.Value]
    """No walk goes back past these."""

    def producer(self, value: ir.Value) -> ir.Node | None:
        node = value.producer()
        return node if node is not None and node.graph is self.graph and value not in self.claimed else None

    def readers(self, value: ir.Value) -> list[ir.Node]:
        return [
            node for node in value.consumers() if node in self.analysis.dag.graph and node.graph is self.graph
        ]

    def long_axes(self, tensor: Placed) -> dict[str, Size]:
        dims = self.analysis.dims(tensor.value) or ()
        return {letter: size for letter, size in zip(tensor.axes, dims, strict=False) if size != 1}

    def length(self, tensor: Placed, letter: str = "t") -> Size:
        return self.long_axes(tensor).get(letter, 1)

    def is_laid(self, tensor: Placed, axes: str) -> bool:
        own = self.long_axes(tensor)
        return len(tensor.axes) == len(axes) and all(tensor.axes.index(x) == axes.index(x) for x in own)

    def moved(self, tensor: Placed, node: ir.Node) -> Placed | None:
        """On the other side of a node that only reorders the axes, or adds or drops some of length 1."""
        analysis, op, back = self.analysis, op_of(node), tensor.value in node.outputs
        if (
            not (node.inputs and node.outputs)
            or (other := (node.inputs if back else node.outputs)[0]) is None
        ):
            return None
        if (dims := analysis.dims(other)) is None or analysis.dtype(other) != analysis.dtype(tensor.value):
            return None
        if op == "Transpose":
            order = node.attributes.get_ints("perm") or range(len(dims))[::-1]
            axes = "".join(tensor.axes[axis] for axis in (np.argsort(order) if back else order))
            return replace(tensor.then(node, other), axes=axes)
        picks_one = op == "Gather" and analysis.scalar(node.inputs[1]) is not None
        if analysis.is_barrier(node) or not (
            op in RESHAPES | {"Expand"} or picks_one or analysis.is_copy(node)
        ):
            return None
        if [size for size in dims if size != 1] != list((own := self.long_axes(tensor)).values()):
            return None
        letters = iter(own)
        return replace(tensor.then(node, other), axes="".join("1" if x == 1 else next(letters) for x in dims))

    def back(self, tensor: Placed) -> Placed:
        """Before all such nodes."""
        while (node := self.producer(tensor.value)) and (earlier := self.moved(tensor, node)):
            tensor = earlier
        return tensor

    def cut_off(self, node: ir.Node, axes: str) -> Dim:
        """How many of the last tokens a Slice drops, if it takes one run of them. `axes` are its input's."""
        analysis = self.analysis
        if op_of(node) != "Slice" or len(node.inputs) < 4 or analysis.ints(node, 4) not in ([], [1]):
            return None
        on, dims = analysis.ints(node, 3), analysis.dims(operands(node)[0])
        stops = analysis.ordinary.fact(node.inputs[2]).items
        if not on or not dims or not stops or len(on) != 1 or axes[on[0]] != "t":
            return None
        stop: Dim = stops[0]
        if isinstance(stop, int) and not 0 <= stop < TO_THE_END:
            return max(-stop, 0)
        dropped = sizes.subtract(dims[on[0]], stop) if sizes.never_negative(stop) else None
        return max(dropped, 0) if isinstance(dropped, int) else dropped

    def origins(self, tensor: Placed) -> Iterator[Placed]:
        """The tensor, and each that it is moved from, or is some of the channels of."""
        found: Placed | None = tensor
        while found is not None:
            yield found
            node = self.producer(found.value)
            found = None if node is None else self.moved(found, node) or self._uncut(found, node)

    def _uncut(self, tensor: Placed, node: ir.Node) -> Placed | None:
        analysis, axis = self.analysis, tensor.axes.index("c") - len(tensor.axes)
        if op_of(node) == "Split" and tensor.axes[node.attributes.get_int("axis", 0)] == "c":
            before = (analysis.dims(x) for x in node.outputs[: node.outputs.index(tensor.value)])
            widths = [dims and dims[axis] for dims in before]
        elif (cut := analysis.cut(node)) and cut[0] == axis:
            dims = analysis.dims(operands(node)[0])
            widths = [dims and slice_bounds(cut[1], 0, dims[axis])[0]]
        else:
            return None
        whole, fixed = tensor.then(node, operands(node)[0]), [x for x in widths if isinstance(x, int)]
        dims = analysis.exact.fact(whole.value).dims
        if len(fixed) < len(widths) or not dims or not isinstance(dims[axis], int):
            return None
        return replace(whole, start=whole.start + sum(fixed))
