"""Rotary position embedding: the two members of each pair of features, mixed by two tables.

    y[a] = x[a] * cos - x[b] * sin        y[b] = x[b] * cos + x[a] * sin

The nodes after `x` are run on the names of its features in place of numbers. Each feature of the result then
says which features and which table entries it is made of, whatever Slices and Concats brought them together.
The values of the tables stay outside the fused node, however they are computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import op_of, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region
from matchers.layers.activation.curves import OPERATORS
from matchers.layers.analysis import Analysis, behind, escaped
from matchers.layers.named_axes import Atom, NamedTensor, broadcast, flat, new_axis, step_back
from matchers.layers.rotary.features import SHUFFLES, Term, names, step
from matchers.lazy.expr import Array

# Wider than any head. It keeps a packed Q/K/V from being tried as x.
_MOST_FEATURES = 1024
# Between a product and the sum, as in `x * cos + rotate_half(x * sin)`.
_MOST_MOVES = 5
_POINTWISE = OPERATORS.keys() | {"Cos", "Sin"}
_DEEPEST = 24
_LARGEST_TABLE = 1 << 25


class Pairs(IntEnum):
    """Where the two members of a pair are."""

    HALVES = 0
    NEIGHBOURS = 1
    INTO_HALVES = 2
    """They are neighbours in x, and in the halves of the result and of the tables."""
    QUARTERS = 3
    """Each half of the features is two halves of its own, as for the two axes of an image."""

    def members(self, width: int) -> tuple[Array, Array]:
        """The places of the first and of the second members of all pairs, in x and in the result."""
        runs = {Pairs.NEIGHBOURS: width // 2, Pairs.QUARTERS: 2}.get(self, 1)
        written = np.arange(width).reshape(runs, 2, -1).swapaxes(0, 1).reshape(2, -1)
        return Pairs.NEIGHBOURS.members(width)[0] if self == Pairs.INTO_HALVES else written, written

    def sources(self, width: int) -> tuple[Array, Array]:
        """For each feature of the result, the one that meets the cosine, and the one that meets the sine."""
        read, written = self.members(width)
        order = np.argsort(written.ravel())
        return read.ravel()[order], read[::-1].ravel()[order]


USUAL_PAIRS = Pairs.HALVES, Pairs.NEIGHBOURS


@dataclass(frozen=True, eq=False)
class Table:
    """`concat(parts)[..., entries] * signs`"""

    parts: Sequence[tuple[ir.Value, int]]
    """Each with the number of its last axes that are taken as one. The axes before are the same in all."""
    entries: Array
    signs: Array
    repeats: bool = False
    """The value has each entry twice, and only the first of each is taken."""


@dataclass(frozen=True, eq=False)
class Rotary:
    region: Region
    x: ir.Value
    lead: int
    """How many axes of x and of the result come before the features, which may be on two axes."""
    width: int
    """The first so many features are rotated."""
    pairs: Pairs
    cos: Table
    sin: Table


def is_anchor(node: ir.Node) -> bool:
    """A sum of two products."""
    return op_of(node) in ("Add", "Sub") and all(_product_behind(value) for value in operands(node))


def _product_behind(value: ir.Value) -> ir.Node | None:
    node = behind(value, SHUFFLES, _MOST_MOVES).producer()
    return node if op_of(node) == "Mul" else None


def match_rotary(analysis: Analysis, anchor: ir.Node, *, prefers_usual: bool = False) -> Rotary | None:
    """None unless both products read parts of one tensor.

    With `prefers_usual`, it is a smaller region with usual pairs where there is one.
    """
    refusal = unusual = None
    for x in _shared_sources(analysis, anchor):
        dims = analysis.dims(x) or ()
        lead = len(dims) - (2 if len(dims) > 1 and dims[-1] == 2 else 1)
        tail = dims[lead:]
        if not dims or not all(isinstance(size, int) for size in tail) or prod(tail) > _MOST_FEATURES:
            continue
        known = analysis.sweep(anchor.graph, x, names(tail), partial(step, analysis, dims[:lead]))
        if anchor.outputs[0] not in known:
            continue
        sums = known[anchor.outputs[0]].flat
        if refusal is None and any(len({term.source for term in terms if term.table}) == 2 for terms in sums):
            message = "it mixes the features of one tensor, but not as a rotation of pairs"
            refusal = Refusal("other-function", anchor, message)
        for y in reversed(known):
            alike = known[y].size == prod(tail) and analysis.dtype(y) == analysis.dtype(x)
            parts = _as_rotation(analysis, known[y].ravel().tolist()) if alike else None
            if parts and anchor in (region := analysis.region(known, x, y)).nodes:
                if (value := region.escape()) is not None:
                    refusal = escaped(value)
                elif prefers_usual and parts[1] not in USUAL_PAIRS:
                    unusual = Rotary(region, x, lead, *parts)
                else:
                    return Rotary(region, x, lead, *parts)
    if unusual is None and refusal is not None:
        raise refusal
    return unusual


def _shared_sources(analysis: Analysis, anchor: ir.Node) -> list[ir.Value]:
    def sources(value: ir.Value) -> dict[ir.Value, None]:
        product = _product_behind(value)
        assert product is not None
        factors = filter(analysis.is_activation, operands(product))
        return {x: None for factor in factors for x in analysis.ancestors(factor, moves, 9)}

    def moves(node: ir.Node) -> bool:
        by_constant = op_of(node) in ("Mul", "MatMul") and any(map(analysis.dag.is_constant, operands(node)))
        swaps_last = op_of(node) == "Transpose" and list(node.attributes.get_ints("perm", ()))[:2] == [0, 1]
        return op_of(node) in SHUFFLES or by_constant or swaps_last

    first, second = map(sources, operands(anchor))
    return sorted((x for x in first if x in second), key=analysis.position)


def _as_rotation(analysis: Analysis, features: Sequence[Any]) -> tuple[int, Pairs, Table, Table] | None:
    width = sum(len(terms) == 2 for terms in features)
    if not width or width % 2 or any(features[j] != (Term(j),) for j in range(width, len(features))):
        return None
    by_source = [{term.source: term for term in terms} for terms in features[:width]]
    for pairs in (each for each in Pairs if each != Pairs.QUARTERS or width % 4 == 0):
        own, partners = pairs.sources(width)
        if any(terms.keys() != {own[j], partners[j]} for j, terms in enumerate(by_source)):
            continue
        cos, sin = (
            _table(analysis, [terms[j] for j, terms in zip(sources, by_source, strict=True)], signs)
            for sources, signs in ((own, np.ones(width)), (partners, np.sign(own - partners)))
        )
        if cos is not None and sin is not None:
            halves = [_halved(analysis, table, pairs) for table in (cos, sin)]
            return width, pairs, *((halves[0], halves[1]) if halves[0] and halves[1] else (cos, sin))
    return None


def _table(analysis: Analysis, terms: Sequence[Term], signs: Array) -> Table | None:
    """One entry for each rotated feature. They may come from several tensors that can be joined."""
    starts: dict[tuple[ir.Value, int], int] = {}
    entries, total = [], 0
    for term in terms:
        if term.table is None:
            return None
        if term.table not in starts:
            value, tail = term.table
            if starts and not analysis.always_alike(value, next(iter(starts))[0]):
                return None
            dims = analysis.dims(value) or ()
            starts[term.table], total = total, total + prod(dims[len(dims) - tail :])
        entries.append(starts[term.table] + term.entry)
    # An entry that serves more than one pair is shared by several heads, so x is not yet cut into heads.
    if np.bincount(entries).max() > 2 or len({tail for _, tail in starts}) > 1:
        return None
    return Table(list(starts), np.array(entries), signs * [term.sign for term in terms])


def _halved(analysis: Analysis, table: Table, pairs: Pairs) -> Table | None:
    """One entry for each pair, if both members of a pair are sure to have the same."""
    entries, signs = (x[pairs.members(len(x))[1]] for x in (table.entries, table.signs))
    if not np.array_equal(*signs) or not (np.array_equal(*entries) or _repeats(analysis, table, pairs)):
        return None
    return replace(table, entries=entries[0], signs=signs[0], repeats=not np.array_equal(*entries))


def _repeats(analysis: Analysis, table: Table, pairs: Pairs) -> bool:
    (value, tail), *others = table.parts
    dims, width = analysis.dims(value), len(table.entries)
    if not dims or others or tail != 1 or not np.array_equal(table.entries, np.arange(dims[-1])):
        return False
    member, run = Atom(2), int(np.diff(pairs.members(width)[1][:, 0])[0])
    last = (*new_axis(width // 2 // run), member, *new_axis(run))
    return _is_even_along(
        analysis, NamedTensor(value, [*map(new_axis, dims[:-1]), last]), member, _DEEPEST, {}
    )


def _is_even_along(
    analysis: Analysis, tensor: NamedTensor, atom: Atom, depth: int, seen: dict[object, bool]
) -> bool:
    """Whether the value is the same all along an atom, for all inputs."""
    atoms = tensor.atoms
    if atom not in atoms:
        return True
    key = tensor.value, tuple(atoms[: atoms.index(atom)])
    if key not in seen:
        if (array := analysis.constant(tensor.value, _LARGEST_TABLE)) is not None:
            lanes = np.moveaxis(array.reshape([each.size for each in atoms]), atoms.index(atom), 0)
            seen[key] = bool(np.array_equal(lanes[0], lanes[1]))
        else:
            sources = _sources(analysis, tensor, atom) if depth else None
            seen[key] = sources is not None and all(
                _is_even_along(analysis, x, atom, depth - 1, seen) for x in sources
            )
    return seen[key]


def _sources(analysis: Analysis, tensor: NamedTensor, atom: Atom) -> list[NamedTensor] | None:
    """The inputs of the value's node, if that treats all places along the atom alike."""
    if (moved := step_back(analysis, tensor)) is not None:
        return [moved]
    node = tensor.value.producer()
    if node is None:
        return None
    op, inputs = op_of(node), operands(node)
    if op in _POINTWISE:
        views = [broadcast(tensor.view, analysis.dims(value)) for value in inputs]
        return [NamedTensor(*pair) for pair in zip(inputs, views, strict=True)] if None not in views else None  # type: ignore[arg-type]
    # Rows that are picked from a table, by position. The atom must lie on an axis after theirs.
    dims = analysis.dims(inputs[0]) if inputs else None
    if dims is None or op not in ("Gather", "Slice"):
        return None
    cut = [node.attributes.get_int("axis", 0)] if op == "Gather" else analysis.ints(node, 3)
    kept = len(dims) - 1 - max(axis % len(dims) for axis in cut) if cut else 0
    if not kept or atom not in flat(*tensor.view[-kept:]):
        return None
    return [NamedTensor(inputs[0], [*map(new_axis, dims[:-kept]), *tensor.view[-kept:]])]
