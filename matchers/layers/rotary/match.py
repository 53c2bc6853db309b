"""Rotary position embedding: the two members of each pair of features, mixed by two tables.

    y[a] = x[a] * cos - x[b] * sin        y[b] = x[b] * cos + x[a] * sin

The nodes after `x` are run on the names of its features in place of numbers. Each feature of the result then
says which features and which table entries it is made of, whatever Slices and Concats brought them together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import op_of, operands
from matchers.graph.refusals import Refusal
from matchers.graph.regions import Region
from matchers.layers.analysis import Analysis, escaped
from matchers.layers.rotary.features import SHUFFLES, Term, names, step
from matchers.layers.rotary.tables import Table, halved
from matchers.lazy.expr import Array

# Wider than any head. It keeps a packed Q/K/V from being tried as x.
_MOST_FEATURES = 1024
# Between a product and the sum, as in `x * cos + rotate_half(x * sin)`.
_MOST_MOVES = 5


@dataclass(frozen=True, eq=False)
class Rotary:
    region: Region
    x: ir.Value
    lead: int
    """How many axes of x and of the result come before the features, which may be on two axes."""
    width: int
    """The first so many features are rotated."""
    interleaved: bool
    cos: Table
    sin: Table


def is_anchor(node: ir.Node) -> bool:
    """A sum of two products."""
    return op_of(node) in ("Add", "Sub") and all(_product_behind(value) for value in operands(node))


def _product_behind(value: ir.Value) -> ir.Node | None:
    node = value.producer()
    for _ in range(_MOST_MOVES):
        if node is not None and op_of(node) in SHUFFLES:
            node = operands(node)[0].producer()
    return node if op_of(node) == "Mul" else None


def match_rotary(analysis: Analysis, anchor: ir.Node) -> Rotary | None:
    """None unless both products read parts of one tensor."""
    refusal = None
    for x in _shared_sources(analysis, anchor):
        dims = analysis.dims(x) or ()
        lead = len(dims) - (2 if len(dims) > 1 and dims[-1] == 2 else 1)
        tail = dims[lead:]
        if not dims or not all(isinstance(size, int) for size in tail) or prod(tail) > _MOST_FEATURES:
            continue
        known = analysis.sweep(anchor.graph, x, names(tail), partial(step, analysis, dims[:lead]))
        if anchor.outputs[0] not in known:
            continue
        if refusal is None and _mixes(known[anchor.outputs[0]]):
            refusal = Refusal(
                "other-function",
                anchor,
                "it mixes the features of one tensor, but not as a rotation of pairs",
            )
        for y in reversed(known):
            alike = known[y].size == prod(tail) and analysis.dtype(y) == analysis.dtype(x)
            if alike and (parts := _as_rotation(analysis, known[y].ravel().tolist())) is not None:
                region = analysis.region(known, x, y)
                if anchor in region.nodes:
                    if (value := region.escape()) is None:
                        return Rotary(region, x, lead, *parts)
                    refusal = escaped(value)
    if refusal is not None:
        raise refusal
    return None


def _shared_sources(analysis: Analysis, anchor: ir.Node) -> list[ir.Value]:
    def sources(value: ir.Value) -> dict[ir.Value, None]:
        product = _product_behind(value)
        assert product is not None
        factors = filter(analysis.is_activation, operands(product))
        return {x: None for factor in factors for x in analysis.ancestors(factor, moves, 9)}

    def moves(node: ir.Node) -> bool:
        by_constant = op_of(node) in ("Mul", "MatMul") and any(map(analysis.dag.is_constant, operands(node)))
        return op_of(node) in SHUFFLES or by_constant

    first, second = map(sources, operands(anchor))
    return sorted((x for x in first if x in second), key=analysis.position)


def _mixes(features: Array) -> bool:
    return any(len({term.source for term in terms if term.table}) == 2 for terms in features.flat)


def _as_rotation(analysis: Analysis, features: Sequence[Any]) -> tuple[int, bool, Table, Table] | None:
    width = sum(len(terms) == 2 for terms in features)
    if not width or width % 2 or any(features[j] != (Term(j),) for j in range(width, len(features))):
        return None
    places = np.arange(width)
    for interleaved, partners in ((False, (places + width // 2) % width), (True, places ^ 1)):
        by_source = [{term.source: term for term in terms} for terms in features[:width]]
        if any(terms.keys() != {j, partners[j]} for j, terms in enumerate(by_source)):
            continue
        cos = _table(analysis, [terms[j] for j, terms in enumerate(by_source)], np.ones(width))
        sin = _table(
            analysis, [terms[partners[j]] for j, terms in enumerate(by_source)], np.sign(places - partners)
        )
        if cos is not None and sin is not None:
            halves = [halved(analysis, table, interleaved) for table in (cos, sin)]
            return width, interleaved, *((halves[0], halves[1]) if halves[0] and halves[1] else (cos, sin))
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
    # An entry that serves more than one pair is shared by several heads, and x has not been cut into heads
    # yet.
    if np.bincount(entries).max() > 2 or len({tail for _, tail in starts}) > 1:
        return None
    return Table(list(starts), np.array(entries), signs * [term.sign for term in terms])
