"""A whole attention: its core, and what a fused node takes over on the way there.

projection -> heads apart -> rotary -> Concat(past, .) -> keys repeated -> core -> heads together
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from matchers.graph.ops import op_of, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region
from matchers.layers.analysis import Analysis
from matchers.layers.attention import layouts
from matchers.layers.attention.core import Core, SideInput, side_input
from matchers.layers.attention.layouts import AttentionAxes, OperandPath, cheapest_place
from matchers.layers.attention.scatters import scatter_of
from matchers.layers.named_axes import Axis, NamedTensor, View, flat, length, new_axis, same_view

IsRotary = Callable[[ir.Node], bool]
"""Whether a node is a fused rotary, with the inputs x, cos and sin."""


class Operand(NamedTuple):
    tensor: NamedTensor
    layout: View
    """In which the fused node takes it."""


@dataclass(frozen=True)
class Cache:
    pasts: Sequence[ir.Value]
    """Of the keys and of the values, like `presents`."""
    presents: Sequence[ir.Value]
    tokens_first: bool
    nodes: Sequence[ir.Node]
    """Those that arrange the pasts for their scatters."""
    places: SideInput | None
    """Of a static cache, where each new token goes."""
    positions: Axis
    """Of the new tokens."""


class _Joined(NamedTuple):
    """The keys or the values, where the new ones meet a past."""

    new: OperandPath
    positions: Axis
    presents: Sequence[OperandPath]
    """Any of these may serve, as may any of `pasts`."""
    pasts: Sequence[OperandPath]
    places: SideInput | None = None


@dataclass(frozen=True)
class Rotation:
    node: ir.Node
    """The queries' rotary. That of the keys is the same."""
    tables: Sequence[SideInput]
    entries: Axis


@dataclass(frozen=True)
class Attention:
    region: Region
    core: Core
    axes: AttentionAxes
    dtype: ir.DataType | None
    scale: float
    query: Operand
    key: Operand
    value: Operand
    result: OperandPath
    cache: Cache | None
    rotation: Rotation | None
    repeats: bool
    """The original repeats its keys or values for the heads of a group."""


def attentions_around(
    analysis: Analysis, core: Core, is_rotary: IsRotary, claimed: Container[ir.Value]
) -> Iterator[Attention]:
    """The ways to fuse it, the largest first. None reaches behind a `claimed` value."""
    for cached, rotated in ((True, True), (True, False), (False, True), (False, False)):
        found = _attention(analysis, core, is_rotary, claimed, cached=cached, rotated=rotated)
        if found is not None and not found.region.makes_cycle(analysis.dag):
            yield found


def _attention(
    analysis: Analysis,
    core: Core,
    is_rotary: IsRotary,
    claimed: Container[ir.Value],
    *,
    cached: bool,
    rotated: bool,
) -> Attention | None:
    graph = core.nodes[0].graph
    back = partial(layouts.walk_back, analysis, graph, claimed)
    queries, keys = (back(OperandPath(x), scaled=True) for x in (core.query, core.key))
    values = back(OperandPath(core.value), scaled=False)
    results = layouts.walk_forward(analysis, core.result)
    passed: list[list[OperandPath]] = [[], [], []]
    positions, joins, rotaries = core.keys, list[_Joined](), []
    if cached:
        for walk in (keys, values):
            if (join := _joined(analysis, walk, core, positions if joins else None, back)) is None:
                return None
            positions = join.positions
            joins.append(join)
        passed[1:] = keys, values
        keys, values = (back(join.new, scaled=False) for join in joins)
    if rotated:
        rotaries = [queries[-1], keys[-1]]
        nodes = [place.tensor.value.producer() for place in rotaries]
        if not all(node is not None and node.graph is graph and is_rotary(node) for node in nodes):
            return None
        passed[:2] = queries, passed[1] + keys
        queries, keys = (
            back(place.then(node, operands(node)[0]), scaled=scaled)
            for place, node, scaled in zip(rotaries, filter(None, nodes), (True, not cached), strict=True)
        )
    walks = [
        *(before + after for before, after in zip(passed, (queries, keys, values), strict=True)),
        results,
    ]
    axes = layouts.find_axes(core, *([place.tensor for place in places] for places in walks))

    result, _ = cheapest_place(analysis, results, [axes.result()], None)
    dtype = analysis.dtype(result.tensor.value)
    chosen = [
        cheapest_place(analysis, queries, axes.layouts(axes.heads, axes.tokens, axes.features), dtype),
        cheapest_place(analysis, keys, axes.layouts(axes.kv_heads, positions, axes.features), dtype),
        cheapest_place(analysis, values, axes.layouts(axes.kv_heads, positions, axes.value_features), dtype),
    ]
    cache = _cache(joins, axes, core.keys) if cached else None
    rotation = _rotation(analysis, rotaries, axes, positions) if rotated else None
    is_cached = cache is not None and {*map(analysis.dtype, (*cache.pasts, *cache.presents))} == {dtype}
    if (cached and not is_cached) or (rotated and rotation is None):
        return None
    inside = [*core.nodes, *result.nodes, *(node for place, _ in chosen for node in place.nodes)]
    inside += cache.nodes if cache else ()
    region = Region.of(analysis.dag, inside, [result.tensor.value, *(cache.presents if cache else ())])
    # A rotary whose result is read outside would be computed twice.
    if rotated and any(_is_read_outside(place, region) for place in rotaries):
        return None
    query, key, value = (Operand(place.tensor, layout) for place, layout in chosen)
    scale = core.scale * chosen[0][0].factor * chosen[1][0].factor
    group = set(flat(axes.group))
    repeats = any(not group.isdisjoint(place.tensor.atoms) for place in (*walks[1], *walks[2]))
    return Attention(region, core, axes, dtype, scale, query, key, value, result, cache, rotation, repeats)


def _is_read_outside(place: OperandPath, region: Region) -> bool:
    private = [place.tensor.value.producer(), *place.nodes]
    joins = {value.producer() for value in region.outputs[1:]}
    if after_cache := [index for index, node in enumerate(place.nodes) if node in joins]:
        private = private[:1] + list(place.nodes[after_cache[0] + 1 :])
    return region.escape(shared=set(region.nodes) - set(private)) is not None


def _joined(
    analysis: Analysis,
    walk: Sequence[OperandPath],
    core: Core,
    positions: Axis | None,
    back: Callable[..., list[OperandPath]],
) -> _Joined | None:
    """If the walk ends in a Concat or a scatter along the keys. `positions` are the new ones, if known."""
    place, keys = walk[-1], core.keys
    node, view = place.tensor.value.producer(), list(place.tensor.view)
    if node is None or node.graph is not core.nodes[0].graph or not node.inputs or node.inputs[0] is None:
        return None
    past = OperandPath(NamedTensor(node.inputs[0], place.tensor.view))
    if (scatter := scatter_of(analysis, place.tensor, keys, positions)) is not None:
        new = place.then(node, *scatter.new)
        return _Joined(new, scatter.positions, walk[::-1], back(past, scaled=False), scatter.places)
    if op_of(node) != "Concat" or len(node.inputs) != 2:
        return None
    axis, fresh = node.attributes["axis"].as_int(), operands(node)[1]
    dims = analysis.dims(fresh)
    if dims is None or not keys or flat(view[axis]) != flat(keys):
        return None
    view[axis] = positions = new_axis(dims[axis]) if positions is None else positions
    fits = dims == tuple(map(length, view))
    return _Joined(place.then(node, fresh, view), positions, [place], [past]) if fits else None


def _cache(joins: Sequence[_Joined], axes: AttentionAxes, keys: Axis) -> Cache | None:
    places, other = (join.places for join in joins)
    if places is not None and other is not None:
        is_alike = places.tensor.value is other.tensor.value and places.tensor.atoms == other.tensor.atoms
        if not is_alike or not set(places.tensor.atoms) <= set(flat(axes.batch, joins[0].positions)):
            return None
        places = replace(places, nodes=(*places.nodes, *other.nodes))
    elif places or other:
        return None
    for tokens_first in (False, True):
        middle = (keys, axes.kv_heads) if tokens_first else (axes.kv_heads, keys)
        wanted = [(axes.batch, *middle, features) for features in (axes.features, axes.value_features)]
        fitting = [
            next((place for place in choices if same_view(place.tensor.view, view)), None)
            for join, view in zip(joins, wanted, strict=True)
            for choices in (join.pasts, join.presents)
        ]
        values = [place.tensor.value for place in fitting if place is not None]
        if len(values) == len(fitting) and values[1] is not values[3]:
            nodes = [node for place in fitting[::2] if place is not None for node in place.nodes]
            return Cache(values[::2], values[1::2], tokens_first, nodes, places, joins[0].positions)
    return None


def _rotation(
    analysis: Analysis, rotaries: Sequence[OperandPath], axes: AttentionAxes, positions: Axis
) -> Rotation | None:
    """If queries and keys are turned alike, by tables that depend on the batch and the token alone."""
    nodes = [node for place in rotaries if (node := place.tensor.value.producer()) is not None]
    # Whether the tables may be longer than an operand is decided anew for the attention.
    settings = [
        {name: x.value for name, x in node.attributes.items() if name != "broadcast"} for node in nodes
    ]
    if settings[0] != settings[1] or length(positions) != length(axes.tokens):
        return None
    entries = new_axis(analysis.known_dims(operands(nodes[0])[1], nodes[0])[-1])
    found, readings = [], []
    for place, node, tokens in zip(rotaries, nodes, (axes.tokens, positions), strict=True):
        *lead, last = place.tensor.view
        if flat(last) != flat(axes.features):
            return None
        try:
            tables = [side_input(analysis, table, [*lead, entries], node) for table in operands(node)[1:]]
        except Refusal:
            return None
        order = flat(axes.batch, tokens, entries)
        if any(table.loose or not set(table.tensor.atoms) <= set(order) for table in tables):
            return None
        found.append(tables)
        readings.append(
            [(x.tensor.value, [(order.index(a), a.size) for a in x.tensor.atoms]) for x in tables]
        )
    return Rotation(nodes[0], found[0], entries) if readings[0] == readings[1] else None
