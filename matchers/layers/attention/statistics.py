"""A row's sum or maximum, however it is brought back to the shape of the rows."""

from math import inf
from typing import NamedTuple

import onnx_ir as ir

from matchers.layers import axes
from matchers.layers.axes import Placed
from matchers.layers.scene import Scene, op_of, operands

_DEEPEST = 8


class Statistic(NamedTuple):
    nodes: tuple[ir.Node, ...]
    """The last is the reduction."""
    axis: int | None
    """From the end. None if it is not one axis."""


def statistic_of(scene: Scene, whole: ir.Value, reduced: ir.Value, op: str) -> Statistic | None:
    """If `reduced` is that reduction of `whole`, and gives each row its own when the two are broadcast."""
    view = [axes.new_axis(size) for size in scene.dims(whole) or ()]
    own, nodes = axes.broadcast(view, scene.dims(reduced)), list[ir.Node]()
    placed = Placed(reduced, own or ())
    while len(nodes) < _DEEPEST and (node := placed.value.producer()) is not None:
        nodes.append(node)
        if op_of(node) == op and node.inputs[0] is whole:
            found = scene.reduced_axes(node) or ()
            kept = [() if place - len(view) in found else axis for place, axis in enumerate(view)]
            direct = len(nodes) == 1 and node.attributes.get_int("keepdims", 1) != 0
            if direct or (own is not None and placed.atoms == axes.flat(*kept)):
                return Statistic(tuple(nodes), found[0] if len(found) == 1 else None)
            return None
        if (
            own is None
            or (earlier := axes.step_back(scene, placed) or _unbounded(scene, placed, node)) is None
        ):
            return None
        placed = earlier
    return None


def _unbounded(scene: Scene, placed: Placed, node: ir.Node) -> Placed | None:
    """The operand of `Max(., -inf)`, which is how JAX gives a maximum its initial value."""
    inputs = operands(node)
    for data, bound in (inputs, inputs[::-1]) if op_of(node) == "Max" and len(inputs) == 2 else ():
        if scene.scalar(bound) == -inf and scene.dims(data) == scene.dims(placed.value):
            return Placed(data, placed.view)
    return None
