"""A row's sum or maximum, however it is brought back to the shape of the rows."""

from math import inf
from typing import NamedTuple

import onnx_ir as ir

from matchers.layers import named_axes as axes
from matchers.layers.analysis import Analysis, op_of, operands
from matchers.layers.named_axes import Placed

_DEEPEST = 8


class Statistic(NamedTuple):
    nodes: tuple[ir.Node, ...]
    """The last is the reduction."""
    axis: int | None
    """From the end. None if it is not one axis."""


def statistic_of(analysis: Analysis, whole: ir.Value, reduced: ir.Value, op: str) -> Statistic | None:
    """If `reduced` is that reduction of `whole`, and gives each row its own when the two are broadcast."""
    view = [axes.new_axis(size) for size in analysis.dims(whole) or ()]
    own, nodes = axes.broadcast(view, analysis.dims(reduced)), list[ir.Node]()
    placed = Placed(reduced, own or ())
    while len(nodes) < _DEEPEST and (node := placed.value.producer()) is not None:
        nodes.append(node)
        if op_of(node) == op and node.inputs[0] is whole:
            found = analysis.reduced_axes(node) or ()
            kept = [() if place - len(view) in found else axis for place, axis in enumerate(view)]
            direct = len(nodes) == 1 and node.attributes.get_int("keepdims", 1) != 0
            if direct or (own is not None and placed.atoms == axes.flat(*kept)):
                return Statistic(tuple(nodes), found[0] if len(found) == 1 else None)
            return None
        if (
            own is None
            or (earlier := axes.step_back(analysis, placed) or _unbounded(analysis, placed, node)) is None
        ):
            return None
        placed = earlier
    return None


def _unbounded(analysis: Analysis, placed: Placed, node: ir.Node) -> Placed | None:
    """The operand of `Max(., -inf)`, which is how JAX gives a maximum its initial value."""
    inputs = operands(node)
    for data, bound in (inputs, inputs[::-1]) if op_of(node) == "Max" and len(inputs) == 2 else ():
        if analysis.scalar(bound) == -inf and analysis.dims(data) == analysis.dims(placed.value):
            return Placed(data, placed.view)
    return None
