"""Follows the operands of a core away from it, and chooses where a fused node takes each of them."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from matchers.graph.regions import reads_only_shape
from matchers.layers import named_axes as axes
from matchers.layers.analysis import RESHAPES, Analysis, op_of
from matchers.layers.attention.core import Select
from matchers.layers.attention.scores import factor_of, selection
from matchers.layers.named_axes import Placed, View

_LONGEST = 16


@dataclass(frozen=True)
class TrailPoint:
    """A place on a trail, with what lies between it and the core."""

    placed: Placed
    nodes: tuple[ir.Node, ...] = ()
    factor: float = 1.0
    selects: tuple[Select, ...] = ()
    """On the result, as where an exporter sets the rows that see no key to 0."""

    def then(self, node: ir.Node, placed: Placed, factor: float = 1.0) -> "TrailPoint":
        return TrailPoint(placed, (*self.nodes, node), self.factor * factor, self.selects)


def trail_back(
    analysis: Analysis,
    graph: ir.Graph | None,
    claimed: Container[ir.Value],
    start: TrailPoint,
    *,
    scaled: bool,
) -> list[TrailPoint]:
    """Through nodes that move elements, and with `scaled` through constant factors too."""
    trail = [start]
    while (
        len(trail) < _LONGEST
        and (node := trail[-1].placed.value.producer()) is not None
        and node.graph is graph
    ):
        last = trail[-1]
        if last.placed.value in claimed or analysis.bars(node):
            break
        if (earlier := axes.step_back(analysis, last.placed)) is not None:
            trail.append(last.then(node, earlier))
        elif scaled and (found := factor_of(analysis, node)) is not None:
            trail.append(last.then(node, Placed(found[0], last.placed.view), found[1]))
        else:
            break
    return trail


def trail_on(analysis: Analysis, result: Placed) -> list[TrailPoint]:
    trail = [TrailPoint(result)]
    while len(trail) < _LONGEST and not (value := trail[-1].placed.value).is_graph_output():
        readers = [node for node in value.consumers() if not reads_only_shape(node)]
        if len(readers) != 1 or readers[0].graph is not value.graph or analysis.bars(readers[0]):
            break
        last, node = trail[-1], readers[0]
        if (later := axes.step_on(analysis, last.placed, node)) is not None:
            trail.append(last.then(node, later))
        elif (select := selection(analysis, node, last.placed.view, ())) and select[0] is value:
            stop = last.then(node, Placed(node.outputs[0], last.placed.view))
            trail.append(replace(stop, selects=(*last.selects, select[1])))
        else:
            break
    return trail


def best_stop(
    analysis: Analysis, trail: Sequence[TrailPoint], layouts: Sequence[View], dtype: ir.DataType | None
) -> tuple[TrailPoint, View]:
    """Where the least work is left around the fused node, and in which of the layouts."""

    def cost(choice: tuple[TrailPoint, View]) -> int:
        stop, layout = choice
        beyond = trail[-1].nodes[len(stop.nodes) :]
        outside = sum(1 if op_of(node) in RESHAPES else 4 for node in beyond)
        repeated = len(stop.placed.atoms) > len(trail[-1].placed.atoms)
        cast = dtype is not None and analysis.dtype(stop.placed.value) != dtype
        return outside + 4 * len(stop.selects) + 20 * repeated + 5 * cast + _moving(stop.placed.view, layout)

    return min(((stop, layout) for stop in trail for layout in layouts), key=cost)


def _moving(view: View, layout: View) -> int:
    if axes.same_view(view, layout):
        return 0
    tangled = any(sum(not isinstance(atom.size, int) for atom in axes.flat(axis)) > 1 for axis in view)
    return (1 if axes.flat(*view) == axes.flat(*layout) else 6) + 3 * tangled
