"""A whole attention: its core, and what a fused node takes over on the way there.

projection -> heads apart -> rotary -> Concat(past, .) -> keys repeated -> core -> heads together
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region
from matchers.layers import named_axes as axes
from matchers.layers.analysis import Analysis, op_of, operands
from matchers.layers.attention.core import Core
from matchers.layers.attention.roles import Roles, find_roles
from matchers.layers.attention.sides import Side, side_of
from matchers.layers.attention.trails import TrailPoint, best_stop, trail_back, trail_on
from matchers.layers.named_axes import Axis, Placed, View

IsRotary = Callable[[ir.Node], bool]
"""Whether a node is a fused rotary, with the inputs x, cos and sin."""


class Operand(NamedTuple):
    placed: Placed
    layout: View
    """In which the fused node takes it."""


@dataclass(frozen=True)
class Cache:
    pasts: Sequence[ir.Value]
    """Of the keys and of the values, like `presents`."""
    presents: Sequence[ir.Value]
    tokens_first: bool


@dataclass(frozen=True)
class Rotation:
    node: ir.Node
    """The queries' rotary. That of the keys is the same."""
    tables: Sequence[Side]
    entries: Axis


@dataclass(frozen=True)
class Attention:
    region: Region
    core: Core
    roles: Roles
    dtype: ir.DataType | None
    scale: float
    query: Operand
    key: Operand
    value: Operand
    result: TrailPoint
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
    back = partial(trail_back, analysis, graph, claimed)
    queries, keys = (back(TrailPoint(x), scaled=True) for x in (core.query, core.key))
    values, results = (
        back(TrailPoint(core.value), scaled=False),
        trail_on(analysis, core.result),
    )
    passed: list[list[TrailPoint]] = [[], [], []]
    positions, joins, turns = core.keys, [keys[-1], values[-1]], []
    if cached:
        new = _before_cache(analysis, joins, core.keys, graph)
        if new is None:
            return None
        passed[1:] = keys, values
        positions, keys, values = (
            new[0],
            *(back(stop, scaled=False) for stop in new[1]),
        )
    if rotated:
        turns = [queries[-1], keys[-1]]
        nodes = [stop.placed.value.producer() for stop in turns]
        if not all(node is not None and node.graph is graph and is_rotary(node) for node in nodes):
            return None
        passed[:2] = queries, passed[1] + keys
        queries, keys = (
            back(stop.then(node, Placed(operands(node)[0], stop.placed.view)), scaled=scaled)
            for stop, node, scaled in zip(turns, filter(None, nodes), (True, not cached), strict=True)
        )
    trails = [
        *(before + after for before, after in zip(passed, (queries, keys, values), strict=True)),
        results,
    ]
    roles = find_roles(core, *([stop.placed for stop in trail] for trail in trails))

    result, _ = best_stop(analysis, results, [roles.result()], None)
    dtype = analysis.dtype(result.placed.value)
    wanted = ((queries, roles.queries()), (keys, roles.keys(positions)), (values, roles.values(positions)))
    chosen = [best_stop(analysis, trail, layouts, dtype) for trail, layouts in wanted]
    cache = _cache(analysis, joins, roles, core.keys, dtype) if cached else None
    rotation = _rotation(analysis, turns, roles, positions) if rotated else None
    if (cached and cache is None) or (rotated and rotation is None):
        return None
    inside = [*core.nodes, *result.nodes, *(node for stop, _ in chosen for node in stop.nodes)]
    region = Region.of(analysis.dag, inside, [result.placed.value, *(cache.presents if cache else ())])
    # A rotary whose result is read outside would be computed twice.
    if rotated and any(_is_read_outside(analysis, stop, region) for stop in turns):
        return None
    query, key, value = (Operand(stop.placed, layout) for stop, layout in chosen)
    scale = core.scale * chosen[0][0].factor * chosen[1][0].factor
    group = set(axes.flat(roles.group))
    repeats = any(not group.isdisjoint(stop.placed.atoms) for stop in (*trails[1], *trails[2]))
    return Attention(region, core, roles, dtype, scale, query, key, value, result, cache, rotation, repeats)


def _is_read_outside(analysis: Analysis, stop: TrailPoint, region: Region) -> bool:
    private = [stop.placed.value.producer(), *stop.nodes]
    joins = {value.producer() for value in region.outputs[1:]}
    if after_cache := [place for place, node in enumerate(stop.nodes) if node in joins]:
        private = private[:1] + list(stop.nodes[after_cache[0] + 1 :])
    return region.escape(shared=set(region.nodes) - set(private)) is not None


def _before_cache(
    analysis: Analysis, joins: Sequence[TrailPoint], keys: Axis, graph: ir.Graph | None
) -> tuple[Axis, list[TrailPoint]] | None:
    """The new positions, and the new keys and values, where both are joined to a past along the keys."""
    positions, found = None, []
    for stop in joins:
        node, view = stop.placed.value.producer(), list(stop.placed.view)
        if node is None or op_of(node) != "Concat" or len(node.inputs) != 2 or node.graph is not graph:
            return None
        axis, new = node.attributes["axis"].as_int(), operands(node)[1]
        dims = analysis.dims(new)
        if dims is None or not keys or axes.flat(view[axis]) != axes.flat(keys):
            return None
        view[axis] = positions = axes.new_axis(dims[axis]) if positions is None else positions
        if dims != tuple(map(axes.length, view)):
            return None
        found.append(stop.then(node, Placed(new, view)))
    assert positions is not None
    return (positions, found) if joins[0].placed.value is not joins[1].placed.value else None


def _cache(
    analysis: Analysis, joins: Sequence[TrailPoint], roles: Roles, keys: Axis, dtype: ir.DataType | None
) -> Cache | None:
    presents = [stop.placed.value for stop in joins]
    pasts = [operands(node)[0] for value in presents if (node := value.producer()) is not None]
    for tokens_first in (False, True):
        middle = (keys, roles.kv_heads) if tokens_first else (roles.kv_heads, keys)
        wanted = [(roles.batch, *middle, features) for features in (roles.features, roles.value_features)]
        if all(axes.same_view(stop.placed.view, view) for stop, view in zip(joins, wanted, strict=True)):
            return (
                Cache(pasts, presents, tokens_first) if {*map(analysis.dtype, presents)} == {dtype} else None
            )
    return None


def _rotation(
    analysis: Analysis, turns: Sequence[TrailPoint], roles: Roles, positions: Axis
) -> Rotation | None:
    """If queries and keys are turned alike, by tables that depend on the batch and the token alone."""
    nodes = [node for stop in turns if (node := stop.placed.value.producer()) is not None]
    # Whether the tables may be longer than an operand is decided anew for the attention.
    settings = [
        {name: x.value for name, x in node.attributes.items() if name != "broadcast"} for node in nodes
    ]
    if settings[0] != settings[1] or axes.length(positions) != axes.length(roles.tokens):
        return None
    entries = axes.new_axis(analysis.known_dims(operands(nodes[0])[1], nodes[0])[-1])
    found, readings = [], []
    for stop, node, tokens in zip(turns, nodes, (roles.tokens, positions), strict=True):
        *lead, last = stop.placed.view
        if axes.flat(last) != axes.flat(roles.features):
            return None
        try:
            tables = [side_of(analysis, table, [*lead, entries], node) for table in operands(node)[1:]]
        except Refusal:
            return None
        order = axes.flat(roles.batch, tokens, entries)
        if any(table.loose or not set(table.placed.atoms) <= set(order) for table in tables):
            return None
        found.append(tables)
        readings.append(
            [(x.placed.value, [(order.index(a), a.size) for a in x.placed.atoms]) for x in tables]
        )
    return Rotation(nodes[0], found[0], entries) if readings[0] == readings[1] else None
