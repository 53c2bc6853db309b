"""Named axes. They are carried through the operators that only move elements, whatever those are.

A reshape cuts axes up and joins them, so an axis of a tensor is a sequence of atoms. Two tensors that share
an atom are indexed alike along it. A tensor that lacks an atom is the same all along it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import RESHAPES, op_of, operand, operands
from matchers.layers.analysis import Analysis, Dims
from matchers.shapes import sizes
from matchers.shapes.sizes import Size

# A Gather that repeats heads has one index for each.
_MOST_INDICES = 1024


class Atom:
    """It is cut in two, for all tensors that have it, once any of them reshapes it."""

    def __init__(self, size: Size) -> None:
        self.size = size
        self.parts: tuple[Atom, ...] = ()


Axis = Sequence[Atom]
"""The outermost atom first. An axis of length 1 has none."""
View = Sequence[Axis]


class NamedTensor(NamedTuple):
    value: ir.Value
    view: View

    @property
    def atoms(self) -> list[Atom]:
        return flat(*self.view)


@dataclass(frozen=True)
class Walk:
    """A walk through the graph: the tensor that it has reached, and the nodes that it has passed."""

    tensor: NamedTensor
    nodes: tuple[ir.Node, ...] = ()

    def then(self, node: ir.Node, value: ir.Value, view: View | None = None, **changes: Any) -> Self:
        """One node further. Without a view, the axes stay as they are."""
        tensor = NamedTensor(value, self.tensor.view if view is None else view)
        return replace(self, tensor=tensor, nodes=(*self.nodes, node), **changes)


def new_axis(size: Size) -> Axis:
    return () if size == 1 else (Atom(size),)


def flat(*axes: Iterable[Atom]) -> list[Atom]:
    """The atoms as finely as they are cut by now."""
    return [leaf for axis in axes for atom in axis for leaf in (flat(atom.parts) if atom.parts else [atom])]


def length(axis: Iterable[Atom]) -> Size:
    size = sizes.product(atom.size for atom in axis)
    assert size is not None
    return size


def open_atoms(axis: Axis) -> list[Atom]:
    return [atom for atom in flat(axis) if not isinstance(atom.size, int)]


def is_tangled(view: View) -> bool:
    """Whether an axis holds two open sizes, which could not be taken apart again."""
    return any(len(open_atoms(axis)) > 1 for axis in view)


def same_view(a: View, b: View) -> bool:
    return list(map(flat, a)) == list(map(flat, b))


def regrouped(view: View, dims: Sequence[Size]) -> View | None:
    """After a reshape. None if the new axes would cut across the atoms."""
    pending, result = flat(*view), []
    for size in dims:
        axis = []
        while size != 1:
            if not pending or size == 0:
                return None
            atom = pending.pop(0)
            if (rest := sizes.ratio(size, atom.size)) is None:
                if (inner := sizes.ratio(atom.size, size)) is None:
                    return None
                atom.parts = Atom(size), Atom(inner)
                pending.insert(0, atom.parts[1])
                atom, rest = atom.parts[0], 1
            axis.append(atom)
            size = rest
        result.append(tuple(axis))
    return None if pending else result


def broadcast(view: View, dims: Sequence[Size] | None) -> View | None:
    """Of an operand of an elementwise operator, from the view of the result."""
    if dims is None or len(dims) > len(view):
        return None
    pairs = list(zip(view[len(view) - len(dims) :], dims, strict=True))
    if any(size not in (1, length(axis)) for axis, size in pairs):
        return None
    return [() if size == 1 else axis for axis, size in pairs]


def step_back(analysis: Analysis, tensor: NamedTensor) -> NamedTensor | None:
    """The input of the node that gives a value, if that node only moves or repeats elements."""
    node = tensor.value.producer()
    source = operand(node, 0) if node is not None and tensor.value is node.outputs[0] else None
    if node is None or source is None or (dims := analysis.dims(source)) is None:
        return None
    if (op := op_of(node)) == "Expand":
        view = broadcast(tensor.view, dims)
    elif op == "Tile" or (op == "Concat" and len(set(node.inputs)) == 1):
        view = _unrepeated(tensor.view, dims, whole=True)
    elif op == "Gather":
        view = _ungathered(analysis, node, tensor.view, dims)
    else:
        view = _rearranged(analysis, node, tensor.view, dims, back=True)
    return None if view is None else NamedTensor(source, view)


def step_forward(analysis: Analysis, tensor: NamedTensor, node: ir.Node) -> NamedTensor | None:
    """The output of a node that reads the value, if it only reshapes or transposes it."""
    if (dims := analysis.dims(node.outputs[0])) is None or node.inputs[0] is not tensor.value:
        return None
    view = _rearranged(analysis, node, tensor.view, dims, back=False)
    return None if view is None else NamedTensor(node.outputs[0], view)


def _rearranged(analysis: Analysis, node: ir.Node, view: View, dims: Dims, *, back: bool) -> View | None:
    """The view on the other side of a node that gives every element once."""
    if op_of(node) == "Transpose":
        order = node.attributes.get_ints("perm") or range(len(dims))[::-1]
        return [view[axis] for axis in (np.argsort(order) if back else order)]
    return view if analysis.is_copy(node) else regrouped(view, dims) if op_of(node) in RESHAPES else None


def _unrepeated(view: View, dims: Sequence[Size], *, whole: bool) -> View | None:
    """Each axis is repeated whole (a b a b), or else element by element (a a b b)."""
    result = []
    for axis, size in zip(view, dims, strict=True):
        times = sizes.ratio(length(axis), size)
        parts = None if times is None else regrouped([axis], [times, size] if whole else [size, times])
        if parts is None:
            return None
        result.append(parts[whole])
    return result


def _ungathered(analysis: Analysis, node: ir.Node, view: View, dims: Sequence[Size]) -> View | None:
    indices = analysis.constant(operands(node)[1], _MOST_INDICES)
    size = dims[node.attributes.get_int("axis", 0)]
    if indices is None or indices.ndim != 1 or not isinstance(size, int) or not size or indices.size % size:
        return None
    for whole, repeat in ((True, np.tile), (False, np.repeat)):
        if np.array_equal(indices, repeat(np.arange(size), indices.size // size)):
            return _unrepeated(view, dims, whole=whole)
    return None
