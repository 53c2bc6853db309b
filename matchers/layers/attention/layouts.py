"""Follows a core's operands away from it, to tell what their axes are and where a node takes each."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from matchers.graph.ops import RESHAPES, op_of
from matchers.graph.regions import reads_only_shape
from matchers.layers import named_axes
from matchers.layers.analysis import Analysis
from matchers.layers.attention.core import Core, Select
from matchers.layers.attention.scores import factor_of, selection
from matchers.layers.named_axes import Atom, Axis, NamedTensor, View, Walk, flat, step_back, step_forward

_LONGEST = 16


@dataclass(frozen=True)
class OperandPath(Walk):
    """From the core to a place where a fused node could take an operand, or give its result."""

    factor: float = 1.0
    selects: tuple[Select, ...] = ()
    """On the result, as where an exporter sets the rows that see no key to 0."""


def walk_back(
    analysis: Analysis,
    graph: ir.Graph | None,
    claimed: Container[ir.Value],
    start: OperandPath,
    *,
    scaled: bool,
) -> list[OperandPath]:
    """Through nodes that move elements, and with `scaled` through constant factors too."""
    places = [start]
    while len(places) < _LONGEST and (node := (last := places[-1]).tensor.value.producer()) is not None:
        if node.graph is not graph or last.tensor.value in claimed or analysis.is_barrier(node):
            break
        if (earlier := step_back(analysis, last.tensor)) is not None:
            places.append(last.then(node, *earlier))
        elif scaled and (found := factor_of(analysis, node)) is not None:
            places.append(last.then(node, found[0], factor=last.factor * found[1]))
        else:
            break
    return places


def walk_forward(analysis: Analysis, result: NamedTensor) -> list[OperandPath]:
    places = [OperandPath(result)]
    while len(places) < _LONGEST and not (value := places[-1].tensor.value).is_graph_output():
        readers = [node for node in value.consumers() if not reads_only_shape(node)]
        if len(readers) != 1 or readers[0].graph is not value.graph or analysis.is_barrier(readers[0]):
            break
        last, node = places[-1], readers[0]
        if (later := step_forward(analysis, last.tensor, node)) is not None:
            places.append(last.then(node, *later))
        elif (select := selection(analysis, node, last.tensor.view, ())) and select[0] is value:
            places.append(last.then(node, node.outputs[0], selects=(*last.selects, select[1])))
        else:
            break
    return places


def cheapest_place(
    analysis: Analysis, places: Sequence[OperandPath], layouts: Sequence[View], dtype: ir.DataType | None
) -> tuple[OperandPath, View]:
    """Where the least work is left around the fused node, and in which of the layouts."""

    def cost(choice: tuple[OperandPath, View]) -> int:
        place, layout = choice
        beyond = places[-1].nodes[len(place.nodes) :]
        outside = sum(1 if op_of(node) in RESHAPES else 4 for node in beyond)
        repeated = len(place.tensor.atoms) > len(places[-1].tensor.atoms)
        cast = dtype is not None and analysis.dtype(place.tensor.value) != dtype
        view = place.tensor.view
        moving = (1 if flat(*view) == flat(*layout) else 6) + 3 * named_axes.is_tangled(view)
        moving *= not named_axes.same_view(view, layout)
        return outside + 4 * len(place.selects) + 20 * repeated + 5 * cast + moving

    return min(((place, layout) for place in places for layout in layouts), key=cost)


@dataclass(frozen=True)
class AttentionAxes:
    """Whether an atom is in the queries, the keys or both settles what it does.

    Batch against heads, and tokens against the heads of a group, is a free choice: any gives the same result,
    and the natural one moves no data.
    """

    batch: Axis
    kv_heads: Axis
    group: Axis
    """The query heads that read one key head."""
    tokens: Axis
    features: Axis
    value_features: Axis

    @property
    def heads(self) -> Axis:
        return (*self.kv_heads, *self.group)

    def layouts(self, heads: Axis, positions: Axis, features: Axis) -> list[View]:
        """The two in which a fused node takes an operand."""
        return [(self.batch, positions, (*heads, *features)), (self.batch, heads, positions, features)]

    def result(self) -> View:
        return self.layouts(self.heads, self.tokens, self.value_features)[0]


def find_axes(
    core: Core,
    queries: Sequence[NamedTensor],
    keys: Sequence[NamedTensor],
    values: Sequence[NamedTensor],
    results: Sequence[NamedTensor],
) -> AttentionAxes:
    """Each sequence follows one tensor away from the core."""
    summed = set(flat(core.features))
    scored = {*core.query.atoms, *core.key.atoms}
    in_keys = {*keys[-1].atoms, *values[-1].atoms}
    order = dict.fromkeys([*queries[-1].atoms, *keys[-1].atoms, *core.result.atoms, *flat(core.features)])
    features = [atom for atom in order if atom in summed]
    mixed = dict.fromkeys([*values[-1].atoms, *core.result.atoms])
    value_features = [atom for atom in mixed if atom in core.result.atoms and atom not in scored]
    outer = [atom for atom in order if atom in scored and atom in core.result.atoms]
    shared, own = [atom for atom in outer if atom in in_keys], [atom for atom in outer if atom not in in_keys]

    every_axis = [flat(axis) for tensor in (*queries, *keys, *values, *results) for axis in tensor.view]

    def beside(others: Sequence[Atom], among: Sequence[Atom]) -> list[Atom]:
        """Those of a fixed size that share an axis with one of the others, in any of the tensors."""
        near = {atom for axis in every_axis if not set(axis).isdisjoint(others) for atom in axis}
        return [atom for atom in among if atom in near and isinstance(atom.size, int)]

    def trailing(tensor: NamedTensor, among: Sequence[Atom]) -> list[Atom]:
        """Those of a fixed size that are not on the first axis."""
        return [atom for atom in among if isinstance(atom.size, int) and atom not in flat(*tensor.view[:1])]

    inner = [*features, *value_features]
    kv_heads = beside(inner, shared) or trailing(keys[-1], shared)
    group = beside(inner, own) or beside(kv_heads, own) or trailing(queries[-1], own[:-1])
    batch = [atom for atom in shared if atom not in kv_heads]
    return AttentionAxes(
        batch, kv_heads, group, [atom for atom in own if atom not in group], features, value_features
    )
