"""What the masks of a decoder's attentions do, for any sizes, any padding and any other inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import inf
from typing import Any

import onnx_ir as ir
import sympy

from matchers.masks import bounds
from matchers.masks.bounds import Element, Interval
from matchers.masks.elements import ElementReader, Index, RunFamily
from matchers.shapes import sizes
from matchers.shapes.facts import INTEGERS
from matchers.shapes.inference import Shapes
from matchers.shapes.sizes import Dim, Size

# A key whose bias is this far below that of the query's own key gets no weight.
_HIDDEN = -1e3
# Each is free to be any number from 0 up. An order is said by adding one to another.
_ROW, _ROWS_AFTER, _QUERY, _QUERIES_AFTER, _START, _GAP, _COUNTED, _COUNTED_IN_GAP = sympy.symbols(
    "row rows_after query queries_after start gap counted counted_in_gap", integer=True, nonnegative=True
)


@dataclass(frozen=True)
class Mask:
    """What one attention does to its scores of [batch, heads, tokens, past + tokens]."""

    bias: ir.Value | None
    keep: ir.Value | None
    fill: float
    """The score where `keep` is false."""
    keep_first: bool
    """The bias is added to the fill too."""
    queries: tuple[Dim, Dim]
    """The batch and the tokens."""
    pasts: Sequence[tuple[Dim, Dim]]
    """The batch and the length of the past keys, and of the past values."""
    marks: ir.Value | None = None
    bounds: ir.Value | None = None
    """With these two, `bias` and `keep` are tables, as tables.py describes them."""

    def score(self, shapes: Shapes, reader: ElementReader, index: Index) -> Interval:
        """What it makes of a score of 0."""
        batch, head, _, key = index
        scores = (self._score(reader, (batch, head, row, key)) for row in self._rows(shapes, reader, index))
        return bounds.interval(bounds.hull(*scores))

    def _rows(self, shapes: Shapes, reader: ElementReader, index: Index) -> Sequence[Dim]:
        """Those of the masks that may hold for the query and the key."""
        if self.marks is None or self.bounds is None:
            return [index[2]]
        if not isinstance(count := (shapes.fact(self.bounds).dims or [None] * 2)[1], int):
            return [None]
        rows = [0]
        for test in range(count):
            mark, bound = (
                reader.broadcast(x, (index[0], test, *index[2:])) for x in (self.marks, self.bounds)
            )
            fails = bounds.at_most(bound, mark)
            rows = [row | bit << test for row in rows for bit in (0, 1) if bit != fails]
        return rows

    def _score(self, reader: ElementReader, index: Index) -> Element:
        bias = 0 if self.bias is None else reader.broadcast(self.bias, index)
        keep = 1 if self.keep is None else reader.broadcast(self.keep, index)
        fill = Interval(self.fill, self.fill)
        return bounds.choose(keep, bias, bounds.add(fill, bias) if self.keep_first else fill)


def causal(shapes: Shapes, padding: ir.Value | None, masks: Sequence[Mask]) -> list[bool]:
    """For each, whether it hides all later keys from every query. Padding that no token sees is exempt."""
    proved = [True] * len(masks)
    own, key = _START + _QUERY, _START + _QUERY + 1 + _GAP
    for first, entry in product([1] if _hide_padding(shapes, padding, masks) else [0, 1], (0, 1)):
        entries = {own: (first, _COUNTED + first), key: (entry, _COUNTED + first + _COUNTED_IN_GAP + entry)}
        query = _Query(shapes, padding, masks, _START, _QUERY, 1 + _GAP, entries)
        for number, mask in enumerate(masks):
            if proved[number] and mask.queries[1] != 1:
                proved[number] = hides(query.score(mask, key), query.score(mask, own))
    return proved


def _hide_padding(shapes: Shapes, padding: ir.Value | None, masks: Sequence[Mask]) -> bool:
    """Whether all hide earlier padding from a token, be it in the past or among the new ones."""
    own = _START + _QUERY + 1 + _GAP
    for past, key in ((_START + 1 + _GAP, _START), (_START, _START + _QUERY)):
        entries = {key: (0, _COUNTED), own: (1, _COUNTED + _COUNTED_IN_GAP + 1)}
        query = _Query(shapes, padding, masks, past, own - past, 0, entries)
        if not all(hides(query.score(mask, key), query.score(mask, own)) for mask in masks):
            return False
    return True


def blind_to_distance(shapes: Shapes, padding: ir.Value, masks: Sequence[Mask]) -> list[bool]:
    """For each, whether every token of the past gets the bias of the query's own key, however far it is."""
    past, place = _START + 1 + _GAP, 0 if masks[0].queries[1] == 1 else _QUERY
    entries = {_START: (1, _COUNTED + 1), past + place: (1, _COUNTED + 2 + _COUNTED_IN_GAP)}
    query = _Query(shapes, padding, masks, past, place, 0, entries)
    return [len({end for key in entries for end in query.score(mask, key)}) == 1 for mask in masks]


def places_of_tokens(shapes: Shapes, padding: ir.Value, masks: Sequence[Mask]) -> list[ir.Value]:
    """The values, such as [1, tokens, 1], that count on from the past's length, whatever is padding."""
    reader, tokens = _Query(shapes, padding, masks, _START, _QUERY, 0, {}).reader, masks[0].queries[1]
    return [
        value
        for value, fact in shapes.facts.items()
        if fact.dtype in INTEGERS and (dims := fact.dims) and dims[0] == 1
        if [size for size in dims if size != 1] == [tokens]
        if reader.broadcast(value, (_QUERY,) * len(dims)) == _START + _QUERY
    ]


def hides(key: Interval, own: Interval) -> bool:
    """Whether a key with the first of these biases gets no weight beside one with the second."""
    return key.high == -inf or (key.high < _HIDDEN and key.high - own.low < _HIDDEN)


class _Query:
    """The new token at `place`, with at least `after` more. All caches have the length `past`."""

    def __init__(
        self,
        shapes: Shapes,
        padding: ir.Value | None,
        masks: Sequence[Mask],
        past: Size,
        place: Size,
        after: Size,
        entries: dict[Size, tuple[int, Size]],
    ) -> None:
        self._shapes, self._past, self._place = shapes, past, place
        self._row = 0 if masks[0].queries[0] == 1 else _ROW
        batch, given = self._row + 1 + (self._row and _ROWS_AFTER), dict[Any, Size]()

        def assume(dims: Sequence[Dim], *meant: Dim) -> None:
            for size, value in zip(dims, meant, strict=True):
                if isinstance(size, sympy.Symbol) and value is not None:
                    given.setdefault(size, value)

        for mask in masks:
            assume(mask.queries, batch, place + 1 + after + _QUERIES_AFTER)
            for cache in mask.pasts:
                assume(cache, batch, past)
        if len(dims := shapes.fact(padding).dims or ()) == 2:
            assume(dims, batch, sizes.add(past, sizes.substituted(masks[0].queries[1], given)))
        places: dict[Index, tuple[int, Size]] = {(self._row, key): each for key, each in entries.items()}
        self.reader = ElementReader(shapes, RunFamily(given, padding, places))

    def score(self, mask: Mask, key: Size) -> Interval:
        """What the mask makes of a score of 0, in any head."""
        if any(self.reader.size(length) != self._past for _, length in mask.pasts):
            return bounds.ANY
        return mask.score(self._shapes, self.reader, (self._row, None, self._place, key))
