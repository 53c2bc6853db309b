"""From a softmax on to the second product: guards, masks, factors, and the cut that drops a sink."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from matchers.graph.refusals import Refusal
from matchers.graph.regions import reads_only_shape
from matchers.layers import named_axes as axes
from matchers.layers.analysis import Analysis, escaped, op_of
from matchers.layers.attention.core import Select
from matchers.layers.attention.guards import guard_after
from matchers.layers.attention.products import PRODUCTS
from matchers.layers.attention.scores import ScorePath, factor_of, selection
from matchers.layers.attention.softmax import FARTHEST, Softmax
from matchers.layers.named_axes import Axis, Placed
from matchers.shapes.moves import slice_bounds


@dataclass(frozen=True)
class Mixing:
    """From the softmax on to some value."""

    placed: Placed
    nodes: tuple[ir.Node, ...] = ()
    uncut: bool = False
    """The sink's probability is still among the others."""
    guard: bool = False
    factor: float = 1.0
    zeroed: Select | None = None

    def on(self, node: ir.Node, placed: Placed | None = None) -> "Mixing":
        placed = placed or Placed(node.outputs[0], self.placed.view)
        return replace(self, placed=placed, nodes=(*self.nodes, node))


def way_to_values(
    analysis: Analysis, softmax: Softmax, start: Placed, way: ScorePath
) -> tuple[Mixing, ir.Node]:
    """With the second product. `way` is what lies before the softmax."""
    assert softmax.axis is not None
    mixing, anchor = Mixing(start, uncut=way.sinks is not None), softmax.nodes[0]
    for _ in range(FARTHEST):
        value = mixing.placed.value
        readers = [x for x in value.consumers() if not reads_only_shape(x) and x not in softmax.nodes]
        if value.is_graph_output() or not readers or any(node.graph is not anchor.graph for node in readers):
            raise escaped(value)
        if mixing.factor == 1 and (guard := guard_after(analysis, value)):
            mixing = replace(mixing, nodes=(*mixing.nodes, *guard.nodes[:-1]), guard=True).on(guard.nodes[-1])
            continue
        node = next((reader for reader in readers if op_of(reader) in PRODUCTS), readers[0])
        if op_of(node) in PRODUCTS and not mixing.uncut:
            return mixing, node
        mixing = _step(analysis, mixing, node, start.view[softmax.axis], way)
    raise Refusal("other-operator", anchor, "its probabilities reach no product")


def _step(analysis: Analysis, mixing: Mixing, node: ir.Node, wide: Axis, way: ScorePath) -> Mixing:
    placed = mixing.placed
    if following := axes.step_on(analysis, placed, node):
        return mixing.on(node, following)
    if (scaled := factor_of(analysis, node)) and scaled[0] is placed.value:
        return replace(mixing.on(node), factor=mixing.factor * scaled[1])
    if mixing.uncut and (following := _without_sinks(analysis, placed, node, wide, way)):
        return replace(mixing.on(node, following), uncut=False)
    found = None if mixing.zeroed or way.sinks else selection(analysis, node, placed.view, way.keys)
    if found and found[0] is placed.value and found[1].fill == 0:
        return replace(mixing.on(node), zeroed=found[1])
    message = f"a fused attention has no place for this {node.op_type} of its probabilities"
    raise Refusal("other-operator", node, message)


def _without_sinks(
    analysis: Analysis, placed: Placed, node: ir.Node, wide: Axis, way: ScorePath
) -> Placed | None:
    """After the Slice that drops the sink's probability."""
    if op_of(node) != "Slice" or analysis.ints(node, 4) not in ([], [1]):
        return None
    starts, cut = analysis.ints(node, 1), analysis.ints(node, 3)
    if not starts or not cut or len(cut) != 1 or axes.flat(placed.view[cut[0]]) != axes.flat(wide):
        return None
    view = list(placed.view)
    view[cut[0]] = way.keys
    fits = slice_bounds(starts[0], 0, axes.length(wide))[0] == int(way.sinks_first)
    return (
        Placed(node.outputs[0], view)
        if fits and analysis.dims(node.outputs[0]) == tuple(map(axes.length, view))
        else None
    )
