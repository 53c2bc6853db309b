"""One node as a rule of inference sees it: its attributes, and what is known of its inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from matchers.shapes import sizes
from matchers.shapes.equations import Equation
from matchers.shapes.facts import MOST_ITEMS, UNKNOWN, Dims, Fact
from matchers.shapes.sizes import Dim
from matchers.shapes.zeros import Zeros


class Unknown(Exception):
    """A rule needs something that is not known."""


@dataclass
class Call:
    op: str
    attrs: Mapping[str, Any]
    inputs: Sequence[Fact | None]
    """None for an input that is left out."""
    outputs: int
    equations: dict[Equation, None]
    """Of the whole model, in the order in which they were met."""
    zeros: Zeros
    ordinary: bool
    """Two open sizes that broadcast are taken to be equal, and no tensor to be empty."""
    scope: int
    """As in an Equation. At 0, every run comes to this node."""
    is_disputed: bool = False

    def input(self, index: int) -> Fact:
        return (self.inputs[index] if index < len(self.inputs) else None) or UNKNOWN

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def dims(self, index: int = 0) -> Dims:
        if (dims := self.input(index).dims) is None:
            raise Unknown
        return dims

    def items(self, index: int, attribute: str = "") -> Sequence[Any] | None:
        """A list that is an input, or was an attribute in older opsets. None if the node has neither."""
        if not self.has(index):
            return self.attrs.get(attribute)
        fact = self.input(index)
        if fact.items is not None:
            return fact.items
        count = sizes.product(self.dims(index))
        if not isinstance(count, int) or count > MOST_ITEMS:
            raise Unknown
        return [None] * count

    def ints(self, index: int, attribute: str = "") -> Sequence[int] | None:
        items = self.items(index, attribute)
        if items is not None and not all(isinstance(item, int) for item in items):
            raise Unknown
        return items

    def same(self, a: Dim, b: Dim) -> Dim:
        """Two sizes without whose equality the node fails. Gives the better known."""
        self._force(a, b, broadcast=False)
        return self.usually_same(a, b)

    def usually_same(self, a: Dim, b: Dim) -> Dim:
        """Two sizes that must be equal unless a tensor is empty."""
        if a is None or b is None or a == b:
            return b if a is None else a
        if isinstance(a, int) and isinstance(b, int):
            raise ValueError(f"the sizes {a} and {b} differ")
        self._note(a, b, broadcast=False)
        return min(a, b, key=_obscurity)

    def broadcast(self, *shapes: Sequence[Dim]) -> Dims:
        result = []
        for met in zip_longest(*map(reversed, shapes), fillvalue=1):
            size, *others = [x for x in met if not isinstance(x, int) or x != 1] or [1]
            for other in others:
                if size is not None and other is not None and size != other:
                    self._force(size, other, broadcast=True)
                    self._note(size, other, broadcast=True)
                    if self.ordinary and not isinstance(size, int) and not isinstance(other, int):
                        size = other = min(size, other, key=_obscurity)
                size = sizes.broadcast(size, other)
            result.append(size if isinstance(size, int) else self.zeros.shortened(self.zeros.settled(size)))
        return tuple(reversed(result))

    def if_empty(self, guard: Dim, rare: Dim, usual: Dim) -> Dim:
        """`rare` where the guard is 0, and `usual` elsewhere."""
        return usual if self.ordinary else self.zeros.choose(guard, rare, usual)

    def nonzero(self, size: Dim) -> None:
        """A size at whose 0 the node fails."""
        if not self.scope:
            self.zeros.forbid(size)

    def usually_not_negative(self, size: Dim) -> None:
        """A size that is negative only for inputs too short to be of use."""
        if self.ordinary and len(sizes.symbols_of(size)) == 1:
            self._note(size, sizes.not_below_zero(size), broadcast=False)

    def disputed(self) -> Dim:
        """For a size that a runtime may get wrong, or refuse, if it knows the inputs' sizes when it loads."""
        self.is_disputed = True
        return None

    def _force(self, a: Dim, b: Dim, *, broadcast: bool) -> None:
        if not self.scope and a != b:
            self.zeros.compare(a, b, broadcast=broadcast)

    def _note(self, a: Dim, b: Dim, *, broadcast: bool) -> None:
        a, b = sizes.usual(a), sizes.usual(b)
        if a is not None and b is not None and a != b:
            self.equations[Equation(a, b, broadcast, self.scope)] = None


def _obscurity(size: Dim) -> tuple[bool, str]:
    """Numbers come first, and then the sizes of the earliest inputs."""
    return not sizes.is_polynomial(size), max((each.name for each in sizes.symbols_of(size)), default="")


Rule = Callable[[Call], Sequence[Fact]]
"""Gives a fact for each output that it knows. It may raise Unknown, or an error for an invalid node."""
Rules = Mapping[tuple[str, str], Rule]
"""By domain and operator."""
