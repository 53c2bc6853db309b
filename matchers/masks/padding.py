"""What a tensor holds where a token of an encoder is padding, and where it is real, at any sizes."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import onnx_ir as ir
import sympy

from matchers.masks import bounds
from matchers.masks.bounds import Interval
from matchers.masks.elements import ElementReader, Index, RunFamily
from matchers.masks.proofs import Mask, hides
from matchers.shapes.inference import Shapes
from matchers.shapes.sizes import Dim, Size

_ROW, _ROWS_AFTER, _FIRST, _GAP, _AFTER = sympy.symbols(
    "row rows_after first gap after", integer=True, nonnegative=True
)
_SECOND = _FIRST + 1 + _GAP


class Padding:
    """`mask` is [batch, tokens], and holds `shown`, which is 1 or 0, for a real token."""

    def __init__(self, shapes: Shapes, mask: ir.Value, shown: int, lead: tuple[Size, Size]) -> None:
        self._shapes, self.mask, self.shown = shapes, mask, shown
        self.batch, self.tokens = lead
        self._row = 0 if self.batch == 1 else _ROW
        self._readers: dict[object, ElementReader] = {}

    def at(
        self, value: ir.Value, rank: int, batch: tuple[int, int] | None, axes: list[int], *, real: bool
    ) -> Interval:
        """Of a value that is broadcast to that rank, with one token on all these axes.

        `batch` is the axis of the rows, and how many places of it each row takes.
        """
        reader, (axis, each) = self._reader({_FIRST: real}), batch or (-1, 1)
        found = []
        for place in range(each):
            places = {axis: self._row * each + place, **dict.fromkeys(axes, _FIRST)}
            found.append(reader.broadcast(value, tuple(map(places.get, range(rank)))))
        return bounds.interval(bounds.hull(*found))

    def is_hidden(self, mask: Mask) -> bool:
        """Whether no real token attends to padding."""
        own = self._score(mask, {_FIRST: True}, _FIRST, _FIRST)
        return all(hides(score, own) for score in self._scores(mask, query=True, key=False))

    def is_hidden_from_padding(self, mask: Mask) -> bool:
        """Whether a padded token too attends to the real ones alone, if its row has any."""
        own = self._score(mask, {_FIRST: False}, _FIRST, _FIRST)
        hidden = [own, *self._scores(mask, query=False, key=False)]
        return all(hides(*pair) for pair in product(hidden, self._scores(mask, query=False, key=True)))

    def is_hidden_from_others(self, mask: Mask) -> bool:
        """The same for queries that are not these tokens."""
        return hides(*(self._score(mask, {_FIRST: real}, None, _FIRST) for real in (False, True)))

    def is_plain(self, mask: Mask, *, query: bool) -> bool:
        """Whether it leaves the scores of all real keys alone, for a real query or for a padded one."""
        own = [self._score(mask, {_FIRST: True}, _FIRST, _FIRST)] * query
        return all(score == (0, 0) for score in (*own, *self._scores(mask, query=query, key=True)))

    def _scores(self, mask: Mask, *, query: bool, key: bool) -> Iterator[Interval]:
        for own, other in ((_FIRST, _SECOND), (_SECOND, _FIRST)):
            yield self._score(mask, {own: query, other: key}, own, other)

    def _score(self, mask: Mask, real: Mapping[Size, bool], query: Dim, key: Size) -> Interval:
        return mask.score(self._shapes, self._reader(real), (self._row, None, query, key))

    def _reader(self, real: Mapping[Size, bool]) -> ElementReader:
        """For the runs in which the tokens at these places of one row are real, or padding."""
        if (name := frozenset(real.items())) not in self._readers:
            meant = self._row + 1 + _ROWS_AFTER, (_SECOND if _SECOND in real else _FIRST) + 1 + _AFTER
            given: dict[Any, Size] = {}
            for dims in ((self.batch, self.tokens), self._shapes.fact(self.mask).dims or ()):
                given |= {x: y for x, y in zip(dims, meant, strict=False) if isinstance(x, sympy.Symbol)}
            entries: dict[Index, tuple[int, Size]] = {
                (self._row, place): (int(is_real == self.shown), sympy.Dummy(integer=True, nonnegative=True))
                for place, is_real in real.items()
            }
            self._readers[name] = ElementReader(self._shapes, RunFamily(given, self.mask, entries))
        return self._readers[name]
