"""The rotary before the queries or the keys of an attention that is one node already.

It may turn only a piece of the operand, which a Concat joins to other features or to other tokens:

    x -> rotary -> Concat(others, .) -> times a factor for each token -> attention
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, permutations
from typing import NamedTuple

import onnx_ir as ir

from matchers.graph.ops import describe, op_of, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region
from matchers.layers.analysis import Analysis
from matchers.layers.attention.core import SideInput, side_input
from matchers.layers.attention.layouts import OperandPath, cheapest_place, walk_back
from matchers.layers.attention.match import IsRotary
from matchers.layers.named_axes import Axis, NamedTensor, View, flat, new_axis, same_view


class OperandAxes(NamedTuple):
    batch: Axis
    heads: Axis
    tokens: Axis
    features: Axis

    @property
    def layouts(self) -> list[View]:
        return [(self.batch, self.tokens, (*self.heads, *self.features)), self]


@dataclass(frozen=True)
class Join:
    """The Concat, of whose pieces one is turned."""

    result: NamedTensor
    axis: int
    pieces: Sequence[ir.Value]
    turned: int
    view: View
    """Of that piece."""
    undoes_a_cut: bool
    """But for the rotary, it gives back the tensor that its pieces were cut from."""


@dataclass(frozen=True)
class Turned:
    operand: NamedTensor
    axes: OperandAxes
    nodes: Sequence[ir.Node]
    node: ir.Node
    """The rotary."""
    x: NamedTensor
    """Before it. All of the operand, unless a Concat is still needed."""
    layout: View
    """In which the attention takes the operand."""
    tables: Sequence[SideInput]
    rows: View
    """The batch, the turned tokens, and the entries of the tables."""
    factors: Sequence[SideInput]
    """They are alike for all features of a head, and so may come before the rotary."""
    join: Join | None

    @property
    def reading(self) -> object:
        """Equal for two operands that are turned by the same angles."""
        order = flat(*self.rows)
        return [(x.tensor.value, [(order.index(a), a.size) for a in x.tensor.atoms]) for x in self.tables]


def turned_operand(analysis: Analysis, value: ir.Value, heads: int, is_rotary: IsRotary) -> Turned | None:
    """None if no rotary is near. A Refusal is at the rotary, which has to stay."""
    dims = analysis.dims(value) or ()
    if len(dims) not in (3, 4) or not isinstance(dims[-1], int):
        return None
    size = dims[-1] // (heads if len(dims) == 3 else 1)
    axes = own = OperandAxes(*map(new_axis, (dims[0], heads, dims[-2], size)))
    operand = NamedTensor(value, axes.layouts[len(dims) - 3])
    back = partial(walk_back, analysis, value.graph, (), scaled=False)

    def is_turned(place: OperandPath) -> bool:
        node = place.tensor.value.producer()
        return node is not None and node.graph is value.graph and is_rotary(node)

    outer, factors = back(OperandPath(operand))[-1], []
    while (found := _factor(analysis, outer.tensor, axes.features)) is not None:
        factors.append(found[1])
        outer = back(outer.then(_node_of(outer), found[0]))[-1]
    after, piece = outer, None
    if not is_turned(outer):
        pieces = [(index, x, back(x)[-1]) for index, x in enumerate(_pieces(analysis, outer))]
        if not (turned := [each for each in pieces if is_turned(each[2])]):
            return None
        index, piece, after = turned[0]
    node = _node_of(after)
    inner, join, cuts = back(after.then(node, operands(node)[0])), None, []
    if piece is not None:
        concat = _node_of(outer)
        axis, parts = concat.attributes["axis"].as_int() % len(piece.tensor.view), operands(concat)
        along = flat(outer.tensor.view[axis])
        if len(turned) > 1 or along not in (flat(axes.tokens), flat(axes.features)):
            raise Refusal("other-operator", node, f"{describe(concat)} joins it to other rotaries or heads")
        own = axes._replace(
            **{"tokens" if along == flat(axes.tokens) else "features": piece.tensor.view[axis]}
        )
        for place in (x for x in inner if same_view(x.tensor.view, piece.tensor.view)):
            plain = [*parts[:index], place.tensor.value, *parts[index + 1 :]]
            if cuts := _cuts(analysis, plain, axis):
                inner = back(place.then(cuts[0], operands(cuts[0])[0], outer.tensor.view))
                break
        join = Join(outer.tensor, axis, parts, index, piece.tensor.view, bool(cuts))
    tables, rows = _tables(analysis, node, after.tensor.view, own)
    dtype = analysis.dtype(value)
    if join is None or join.undoes_a_cut:
        place, layout = cheapest_place(analysis, inner, axes.layouts, dtype)
    else:
        place, _ = cheapest_place(analysis, inner, [join.view], analysis.dtype(join.result.value))
        _, layout = cheapest_place(analysis, [outer], axes.layouts, dtype)
    nodes = [*place.nodes, *cuts]
    # What lies before the rotary may stay for other readers. The rest would be computed twice.
    region = Region.of(analysis.dag, nodes, [value])
    if (escaped := region.escape(shared=set(nodes) - {node, *after.nodes})) is not None:
        raise needed_outside(node, escaped)
    return Turned(operand, axes, nodes, node, place.tensor, layout, tables, rows, factors, join)


def needed_outside(rotary: ir.Node, value: ir.Value) -> Refusal:
    return Refusal("read-outside", rotary, f"{value.name!r} is not read by one attention alone")


def _node_of(place: OperandPath) -> ir.Node:
    node = place.tensor.value.producer()
    assert node is not None
    return node


def _factor(analysis: Analysis, tensor: NamedTensor, features: Axis) -> tuple[ir.Value, SideInput] | None:
    """The operands of a Mul that scales all features of a head alike."""
    node = tensor.value.producer()
    for data, other in permutations(operands(node)) if node and op_of(node) == "Mul" else ():
        dims = analysis.dims(other)
        if node and dims is not None and analysis.dims(data) == analysis.dims(tensor.value):
            side = side_input(analysis, other, tensor.view, node)
            if not side.loose and set(side.tensor.atoms).isdisjoint(flat(features)):
                return data, side
    return None


def _pieces(analysis: Analysis, place: OperandPath) -> list[OperandPath]:
    """The inputs of the Concat that gives the tensor."""
    node, pieces = place.tensor.value.producer(), []
    for value in operands(node) if node and op_of(node) == "Concat" else ():
        view, concat = list(place.tensor.view), _node_of(place)
        axis = concat.attributes["axis"].as_int()
        view[axis] = new_axis(analysis.known_dims(value, concat)[axis])
        pieces.append(place.then(concat, value, view))
    return pieces


def _cuts(analysis: Analysis, pieces: Sequence[ir.Value], axis: int) -> list[ir.Node]:
    """The Split or the Slices that cut one tensor into just these pieces. Empty if there are none."""
    nodes = [node for piece in pieces if (node := piece.producer()) and op_of(node) in ("Split", "Slice")]
    if len(nodes) < len(pieces) or len({node.inputs[0] for node in nodes}) > 1:
        return []
    dims = analysis.known_dims(operands(nodes[0])[0], nodes[0])
    if op_of(nodes[0]) == "Split":
        is_along = nodes[0].attributes.get_int("axis", 0) % len(dims) == axis
        return nodes[:1] if is_along and list(nodes[0].outputs) == list(pieces) else []
    *starts, end = accumulate((analysis.known_dims(x, nodes[0])[axis] for x in pieces), initial=0)
    for node, start in zip(nodes, starts, strict=True):
        if analysis.cut(node) not in ((axis - len(dims), start), (axis - len(dims), start - end)):
            return []
    return nodes if end == dims[axis] else []


def _tables(analysis: Analysis, node: ir.Node, view: View, axes: OperandAxes) -> tuple[list[SideInput], View]:
    if flat(view[-1]) != flat(axes.features):
        raise Refusal("other-axis", node, "what it turns is not one head of its attention")
    entries = new_axis(analysis.known_dims(operands(node)[1], node)[-1])
    tables = [side_input(analysis, table, [*view[:-1], entries], node) for table in operands(node)[1:]]
    rows = axes.batch, axes.tokens, entries
    if any(not set(table.tensor.atoms) <= set(flat(*rows)) for table in tables):
        raise Refusal("other-axis", node, "its angles may differ between the heads of its attention")
    return tables, rows
