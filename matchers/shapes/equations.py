"""Sizes that the graph needs to be equal, and what follows for the sizes of its inputs."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from matchers.shapes import sizes
from matchers.shapes.sizes import Dim, Least, NotBelowZero, Quotient, Size

_LONGEST_WINDOW = 1 << 14


class Equation(NamedTuple):
    """It holds in each run that succeeds and in which no tensor is empty."""

    left: Size
    right: Size
    broadcast: bool
    """The node also runs if either side is 1."""
    scope: int = 0
    """Not 0 in a branch or a loop's body, which a run may never enter. It numbers the walks of those."""


def solve(equations: Iterable[Equation], solved: Mapping[Any, Size]) -> dict[Any, Size]:
    """More symbols in terms of the others, as in ordinary use: a mask is as long as the keys it hides."""
    solved = dict(solved)
    readers: defaultdict[Any, set[Any]] = defaultdict(set)  # For a symbol, the solved ones that hold it.

    def record(name: Any, size: Dim) -> None:
        if size is None:
            solved.pop(name, None)
            return
        solved[name] = size
        for symbol in sizes.symbols_of(size):
            readers[symbol].add(name)

    for pair in list(solved.items()):
        record(*pair)
    for equation in _with_namesakes(equations):
        left, right = (sizes.substituted(side, solved) for side in (equation.left, equation.right))
        found = _solution(left, right, equation)
        for name, size in found.items():
            for reader in sorted(readers.pop(name, ()), key=lambda each: each.name):
                record(reader, sizes.substituted(solved.get(reader), found))
            record(name, size)
    return solved


def _solution(left: Dim, right: Dim, equation: Equation) -> dict[Any, Size]:
    difference = sizes.subtract(_uncut(left, right), _uncut(right, left))
    found = _long_enough(left, right) or _isolated(difference) or {}
    if equation.broadcast and (isinstance(left, int) or isinstance(right, int)):
        # The size is that number or 1. torch tells which, as it gives a fixed size a name such as "16".
        return {name: size for name, size in found.items() if sizes.axis_names_in(name) == {str(size)}}
    for one, other in ((left, right), (right, left)):
        found = found or _undivided(one, other) or {}
        if not (found or equation.broadcast or equation.scope):
            found = _multiple(one, other) or _fixed(one, other)
    return found


def _with_namesakes(equations: Iterable[Equation]) -> Iterator[Equation]:
    """An exporter that knows two sizes to be equal may reshape one input by the size of the other.

    That leaves a division that does not come out, and only the declared names say why it should: two are
    the same, or one is a number, as in `tokens * "2" // 2`.
    """
    for equation in equations:
        for side in equation[:2]:
            for division in sorted(sizes.quotients_in(side), key=sizes.digest):
                above, below = (sorted(sizes.symbols_of(part), key=str) for part in division.args)
                for a, b in product(above, below):
                    if a != b and sizes.axis_names_in(a) == sizes.axis_names_in(b) != {""}:
                        yield Equation(a, b, broadcast=False)
                for a in above if len(above) > 1 and not below else ():
                    if (name := min(sizes.axis_names_in(a))).isdecimal():
                        yield Equation(a, int(name), broadcast=False)
        yield equation


def _uncut(size: Dim, other: Dim) -> Dim:
    """An input that is cut to the length it needs is taken to have just that length. A table is not."""
    if isinstance(size, Least) and other in size.args:
        whole = size.args[1 - size.args.index(other)]
        return size if whole.is_Integer else whole
    return size


def _long_enough(size: Dim, clipped: Dim) -> dict[Any, Size] | None:
    """Where a size must not be negative, its one symbol is counted from the least number that suffices."""
    if not isinstance(clipped, NotBelowZero) or clipped.args[0] != size or len(sizes.symbols_of(size)) != 1:
        return None
    (name,) = sizes.symbols_of(size)
    least = bisect(
        range(_LONGEST_WINDOW), False, key=lambda x: sizes.at_most(0, sizes.substituted(size, {name: x}))
    )
    return {name: sizes.derived(name, "-") + least} if 0 < least < _LONGEST_WINDOW else None


def _undivided(division: Dim, size: Dim) -> dict[Any, Size] | None:
    """`batch * width // 64 == batch`, where a Reshape has put the batch at its -1, tells the width."""
    if not isinstance(division, Quotient) or not sizes.symbols_of(size):
        return None
    above, below = map(sizes.plain, division.args)
    return _isolated(sizes.subtract(sizes.ratio(above, size), below))


def _multiple(whole: Dim, size: Dim) -> dict[Any, Size]:
    """`n == k * (n // k)`, where a Reshape cuts an axis into blocks, makes n a multiple of k.

    A further factor can only be 1, so one such as `width // 24` tells the width.
    """
    for division in sorted(sizes.quotients_in(size), key=sizes.digest):
        above, below = division.args
        blocks = sizes.product([sizes.ratio(whole, sizes.plain(above)), division, sizes.plain(below)])
        rest = sizes.ratio(size, blocks)
        if isinstance(rest, Quotient) and rest.args[0].is_Symbol and rest.args[1].is_Integer:
            return {rest.args[0]: int(rest.args[1])}
        if rest == 1 and above.is_Symbol:
            multiple = sizes.multiply(sizes.derived(above, "/"), sizes.plain(below))
            return {above: multiple} if multiple is not None and above not in sizes.symbols_of(below) else {}
    return {}


def _fixed(size: Dim, number: Dim) -> dict[Any, Size]:
    """A size such as `(height // 16) * (width // 16)` can be fixed, though none of its symbols is."""
    return {size: number} if isinstance(number, int) and sizes.quotients_in(size) else {}


def _isolated(difference: Dim) -> dict[Any, Size] | None:
    """The latest symbol that `difference == 0` gives as a size that is never negative."""
    if difference is None or isinstance(difference, int):
        return None
    for name in sorted(sizes.symbols_of(difference), key=lambda each: each.name, reverse=True):
        if factor := int(difference.as_coefficients_dict().get(name, 0)):
            value = sizes.ratio(sizes.subtract(factor * name, difference), factor)
            if value is not None and sizes.never_negative(value) and name not in sizes.symbols_of(value):
                return {name: value}
    return None
