"""A static cache: the new keys or values replace some positions of a past that keeps its length."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import op_of, operands
from matchers.graph.refusals import Refusal
from matchers.layers.analysis import Analysis
from matchers.layers.attention.core import SideInput, side_input
from matchers.layers.named_axes import Axis, NamedTensor, View, flat, length, new_axis

_LONGEST_COUNT = 1 << 12


@dataclass(frozen=True)
class Scatter:
    new: NamedTensor
    positions: Axis
    """Of the new tokens."""
    places: SideInput
    """Where each of them goes. They need not be consecutive."""


def scatter_of(analysis: Analysis, result: NamedTensor, keys: Axis, positions: Axis | None) -> Scatter | None:
    """If a scatter gives the tensor, and moves its updates along the keys alone."""
    node, view = result.value.producer(), list(result.view)
    if node is None or op_of(node) not in ("ScatterElements", "ScatterND"):
        return None
    _, indices, updates = operands(node)
    axes = [index for index, axis in enumerate(view) if keys and flat(axis) == flat(keys)]
    dims = analysis.dims(updates)
    is_plain = node.attributes.get_string("reduction", "none") == "none"
    if not is_plain or not axes or dims is None or len(dims) != len(view):
        return None
    view[axes[0]] = positions = new_axis(dims[axes[0]]) if positions is None else positions
    if dims != tuple(map(length, view)):
        return None
    try:
        if op_of(node) == "ScatterND":
            places = _coordinate(analysis, node, view, axes[0])
        elif node.attributes.get_int("axis", 0) % len(view) == axes[0] and analysis.dims(indices) == dims:
            places = side_input(analysis, indices, view, node)
        else:
            return None
    except Refusal:
        return None
    return None if places is None or places.loose else Scatter(NamedTensor(updates, view), positions, places)


def _coordinate(analysis: Analysis, node: ir.Node, view: View, axis: int) -> SideInput | None:
    """Of a ScatterND's indices, that along one axis, if each of the others is the update's own."""
    indices = operands(node)[1]
    *lead, depth = analysis.known_dims(indices, node)
    if depth != len(lead) or axis >= len(lead) or lead != list(map(length, view[: len(lead)])):
        return None
    join, parts, nodes = indices.producer(), [indices], []
    if depth != 1 and join is not None and op_of(join) == "Concat":
        parts, nodes = operands(join), [join]
    if [analysis.dims(part) for part in parts] != [(*lead, 1)] * len(lead):
        return None
    sides = [side_input(analysis, part, [*view[: len(lead)], ()], node) for part in parts]
    for side, own in zip(sides, view, strict=False):
        if side is not sides[axis]:
            if side.loose or side.tensor.atoms != flat(own) or not _counts(analysis, side.tensor.value):
                return None
            nodes += filter(None, [side.tensor.value.producer()])
        nodes += side.nodes
    return replace(sides[axis], nodes=tuple(nodes))


def _counts(analysis: Analysis, value: ir.Value) -> bool:
    """Whether it holds 0, 1, 2 and so on."""
    if (array := analysis.constant(value, _LONGEST_COUNT)) is not None:
        return np.array_equal(array.ravel(), np.arange(array.size))
    node = value.producer()
    return (
        node is not None and op_of(node) == "Range" and list(map(analysis.scalar, node.inputs[::2])) == [0, 1]
    )
