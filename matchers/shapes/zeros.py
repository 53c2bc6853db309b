"""Which open sizes can be 0. Any can, unless the model then fails.

Reshape reads a 0 as "keep this size", and Concat passes over an empty operand. So their sizes are an
IfEmpty, which goes again wherever the empty case makes no difference or cannot run.
"""

from collections.abc import Iterable
from itertools import product
from typing import Any

import sympy

from matchers.shapes import sizes
from matchers.shapes.sizes import Broadcast, Dim, IfEmpty, Least, Merged

Case = frozenset[Any]
"""Symbols, and functions of them, that are all 0."""

_MOST_CASES = 8


class Zeros:
    """What one model's nodes have shown so far."""

    def __init__(self) -> None:
        self._failing: set[Case] = set()
        self._kept: set[Case] = set()

    def cases(self, size: Dim) -> list[Case]:
        """In a run that succeeds, the size is 0 only if one of these holds."""
        return [case for case in _cases(size) if not self._fails(case)]

    def implies(self, size: Dim, other: Dim) -> bool:
        """Whether `other` is 0 whenever `size` is."""
        return all(_under(other, case) == 0 for case in self.cases(size))

    def settled(self, size: Dim) -> Dim:
        """The usual size, if it is also right in each empty case."""
        if not (guards := sizes.guards_in(size)):
            return size
        usual = sizes.usual(size)
        for case in self._empty_cases(guards):
            if (found := _under(size, case)) is None or found != _under(usual, case):
                self._kept.add(case)
                return size
        return usual

    def choose(self, guard: Dim, rare: Dim, usual: Dim) -> Dim:
        """`rare` where the guard is 0, and `usual` elsewhere."""
        if not (cases := self.cases(guard)):
            return usual
        if guard is None or rare is None or usual is None:
            self._kept.update(cases)
            return None
        return self.shortened(self.settled(sizes.plain(IfEmpty(guard, rare, usual))))

    def shortened(self, size: Dim) -> Dim:
        if (short := sizes.shortened(size)) != size and not self.cases(size):
            self.forbid(short)
        return short

    def forbid(self, size: Dim) -> None:
        """The model fails where this size is 0."""
        self._failing.update(case for case in self.cases(size) if _under(size, case) == 0)

    def compare(self, a: Dim, b: Dim, *, broadcast: bool) -> None:
        """The model fails where these sizes differ."""
        for case in self._empty_cases(sizes.guards_in(a) | sizes.guards_in(b))[:_MOST_CASES]:
            met = {_under(a, case), _under(b, case)} - ({1} if broadcast else set())
            if len(met) == 2 and all(isinstance(size, int) for size in met):
                self._failing.add(case)

    def learned_late(self) -> bool:
        """Whether a case that was kept, since the last such question, has been seen to fail by now."""
        kept, self._kept = self._kept, set()
        return any(map(self._fails, kept))

    def _empty_cases(self, guards: Iterable[Any]) -> list[Case]:
        """In an order that is the same in every run."""
        return sorted(
            {case for guard in guards for case in self.cases(guard)},
            key=lambda case: sorted(map(sizes.digest, case)),
        )

    def _fails(self, case: Case) -> bool:
        return case in self._failing or any(
            case - {part} in self._failing or frozenset([part]) in self._failing for part in case
        )


@sizes.remembered
def _cases(size: Any) -> frozenset[Case]:
    if size is None:
        return frozenset([Case()])
    if isinstance(size, int) or size.is_Integer:
        return frozenset([] if size else [Case()])
    if size.is_Add and sizes.never_negative(size):
        return _together(size.args)
    if size.is_Mul or isinstance(size, Broadcast | Least):
        return frozenset(case for part in size.args for case in _cases(part))
    if size.is_Pow:
        return _cases(size.base)
    if isinstance(size, IfEmpty):
        return _together(size.args[:2]) | _cases(size.args[2])
    return frozenset([Case([size])])


def _together(parts: Iterable[Any]) -> frozenset[Case]:
    """The cases in which all the parts are 0. Leaving a part out only makes them more general."""
    found = frozenset([Case()])
    for cases in map(_cases, parts):
        if len(found) * len(cases) <= _MOST_CASES:
            found = frozenset(a | b for a, b in product(found, cases))
    return found


@sizes.remembered
def _under(size: Dim, case: Case) -> Dim:
    if size is None or isinstance(size, int):
        return size
    merged = (
        each
        for each in sizes.symbols_of(size)
        if isinstance(each, Merged) and not case.isdisjoint(each.members)
    )
    return sizes.plain(size.xreplace(dict.fromkeys((*case, *merged), sympy.S.Zero)))
