"""The numbers that a region's open sizes may be, beside those of ordinary use.

A layer is matched on ordinary sizes, which are equal wherever they meet. The model may also run where some of
those are 1, 0 or simply unequal. Such sizes are listed here, less those on which any node of the model fails.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache, cached_property
from itertools import chain, combinations, cycle
from math import prod
from typing import Any

import onnx_ir as ir

from matchers.graph.regions import Region
from matchers.layers.analysis import Analysis
from matchers.shapes import sizes
from matchers.shapes.equations import Equation
from matchers.shapes.sizes import Dim, Size

Assignment = Mapping[Any, int]
"""A number for each symbol."""

_USUAL = (3, 5, 7, 4, 6, 2)
_AT_EACH_END = 3
_FARTHEST = 128
_MOST_DOUBLINGS = 16


def number(size: Any, given: Assignment) -> int | None:
    """None if the size has no value there. sympy's own substitution is a hundred times slower."""
    if size is None or isinstance(size, int):
        return size
    if not size.args:
        return int(size) if size.is_Integer else given.get(size)
    if isinstance(size, sizes.IfEmpty) and isinstance(size.args[1], sizes.Merged):
        return number(size.args[2], given)  # The rare size is not written out, so it has no number.
    parts: list[Any] = [number(part, given) for part in size.args]
    if None in parts:
        return None
    return sum(parts) if size.is_Add else prod(parts) if size.is_Mul else _applied(size.func, *parts)


def numbers(dims: Sequence[Any], given: Assignment) -> list[int]:
    """The sizes, for given values of their symbols."""
    return [size if isinstance(size := sizes.substituted(dim, given), int) else 1 for dim in dims]


@cache
def _applied(function: Any, *arguments: int) -> int | None:
    result = function(*arguments)
    return int(result) if result.is_Integer else None


class OpenSizes:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._known: dict[tuple[frozenset[Any], frozenset[int]], list[Assignment]] = {}
        self._exact = _Equations(analysis.exact.equations)
        self._ordinary = _Equations(analysis.ordinary.equations)

    def ordinary(self, given: Assignment, dims: Iterable[Size]) -> Assignment:
        """Numbers near these for the symbols of ordinary shapes, on which a region of those sizes can run.

        Sizes such as `a * b // 24` and `c // 2` may have to be equal, though no symbol could be solved for.
        """
        given = dict(given)
        # They are raised until no division gives 0 or 1. A stride leaves nothing of a few places.
        for part in sorted({part for size in set(dims) for part in sizes.quotients_in(size)}, key=str):
            for _ in range(_MOST_DOUBLINGS):
                if numbers([part], given)[0] > 1:
                    break
                above, below = map(sizes.symbols_of, part.args)
                given |= {symbol: 2 * given[symbol] for symbol in (above - below) & given.keys()}
        for left, right, *_ in self._ordinary.among(given):
            if sizes.symbols_of(left) and sizes.symbols_of(right):
                own = sorted(sizes.symbols_of(left) | sizes.symbols_of(right), key=_name)
                near = ({**given, x: size} for size in range(1, _FARTHEST) for x in own)
                fitting = (x for x in chain([given], near) if number(left, x) == number(right, x) != 0)
                given = next(fitting, given)
        return given

    def of(self, values: Collection[ir.Value]) -> Sequence[Assignment]:
        """For the symbols in the exact shapes of these values. The first is ordinary."""
        facts = map(self._analysis.exact.fact, values)
        met = {size for fact in facts for size in (*(fact.dims or ()), *(fact.items or ()))}
        symbols = frozenset(x for size in met if not isinstance(size, float) for x in sizes.symbols_of(size))
        graphs = (value.graph for value in values if isinstance(value.graph, ir.Graph))
        key = symbols, frozenset(self._analysis.exact.scopes.get(graph, 0) for graph in graphs)
        if key not in self._known:
            self._known[key] = self._possible(*key)
        return self._known[key]

    def deciding(
        self, value: ir.Value, axis: int, inputs: Sequence[ir.Value], region: Region
    ) -> list[tuple[ir.Value, int]]:
        """The axes of these inputs whose broadcast is that axis of a value in the region, if any."""
        analysis, alike = self._analysis, dict[Dim, tuple[ir.Value, int]]()
        meaning, exact = (analysis.dims(value) or ())[axis], analysis.exact.fact(value).dims
        if isinstance(meaning, int) or exact is None:
            return []
        for each in inputs:
            pairs = zip(analysis.dims(each) or (), analysis.exact.fact(each).dims or (), strict=False)
            for place, (_, size) in filter(lambda pair: pair[1][0] == meaning, enumerate(pairs)):
                alike.setdefault(size, (each, place))
        trials = self._filled(region)
        for group in (*([size] for size in alike), list(alike)):
            met = (max((number(size, given) or 0 for size in group), default=0) for given in trials)
            if all(length == number(exact[axis], given) for length, given in zip(met, trials, strict=True)):
                return [alike[size] for size in group]
        return []

    def may_differ(self, a: ir.Value, b: ir.Value, axes: int, region: Region) -> bool:
        """Whether the first so many axes of two values in the region can have other lengths."""
        first, second = ((self._analysis.exact.fact(value).dims or ())[:axes] for value in (a, b))
        pairs = list(zip(first, second, strict=False))
        return len(pairs) < axes or any(
            x != y and (number(x, given) != number(y, given) or number(x, given) is None)
            for given in self._filled(region)
            for x, y in pairs
        )

    def in_proportion(self, values: Iterable[ir.Value], result: ir.Value, region: Region) -> bool:
        """Whether each value always has the same share of the result's elements, so none is broadcast."""

        def count(value: ir.Value, given: Assignment) -> int | None:
            dims = self._analysis.exact.fact(value).dims
            lengths = [number(size, given) for size in ((None,) if dims is None else dims)]
            return prod(filter(None, lengths)) if all(lengths) else None

        trials = self._filled(region)
        for value in values:
            pairs = [(count(value, given), count(result, given)) for given in trials]
            shares = {Fraction(part, whole) if part and whole else None for part, whole in pairs}
            if None in shares or len(shares) > 1:
                return False
        return True

    def _filled(self, region: Region) -> list[Assignment]:
        """The sizes at which no tensor is empty."""
        return [given for given in self.of([*region.inputs, *region.values]) if 0 not in given.values()]

    def _possible(self, symbols: frozenset[Any], scopes: Collection[int]) -> list[Assignment]:
        meanings = {x: self._meanings.get(x, x) for x in sorted(symbols, key=_name)}
        free = sorted({x for size in meanings.values() for x in sizes.symbols_of(size)}, key=_name)
        chosen = self.ordinary(dict(zip(free, cycle(_USUAL))), meanings.values())
        usual, *others = {tuple(given.values()): given for given in _variations(meanings, chosen)}.values()
        # An equation that the usual sizes miss asks for special ones. None tells of empty tensors.
        equations = [each for each in self._exact.among(symbols, scopes) if _holds(each, usual)]
        possible = (x for x in others if 0 in x.values() or all(_holds(each, x) for each in equations))
        nonzero = self._analysis.exact.nonzero & symbols
        return [usual, *(given for given in possible if all(given[x] for x in nonzero))]

    @cached_property
    def _meanings(self) -> dict[Any, Size]:
        """What each symbol of the exact shapes is in ordinary use."""
        found: dict[Any, Size] = {}
        for value, fact in self._analysis.exact.facts.items():
            for size, meaning in zip(fact.dims or (), self._analysis.dims(value) or (), strict=False):
                if getattr(usual := sizes.usual(size), "is_Symbol", False):
                    found.setdefault(usual, meaning)
        return found


class _Equations:
    """Each is filed under the latest of its symbols, so that a layer looks at few but its own."""

    def __init__(self, equations: Iterable[Equation]) -> None:
        self._filed: defaultdict[Any, list[tuple[Equation, frozenset[Any]]]] = defaultdict(list)
        for equation in equations:
            if own := sizes.symbols_of(equation.left) | sizes.symbols_of(equation.right):
                self._filed[max(own, key=_name)].append((equation, own))

    def among(self, symbols: Collection[Any], scopes: Collection[int] = ()) -> list[Equation]:
        """Those of the main graph and these bodies that have no other symbol, which could meet them."""
        filed = (each for symbol in sorted(symbols, key=_name) for each in self._filed[symbol])
        return [
            equation for equation, own in filed if own.issubset(symbols) and equation.scope in (0, *scopes)
        ]


def _name(symbol: Any) -> str:
    return str(symbol.name)


def _holds(equation: Equation, given: Assignment) -> bool:
    left, right = number(equation.left, given), number(equation.right, given)
    return left == right or None in (left, right) or (equation.broadcast and 1 in (left, right))


def _variations(meanings: Mapping[Any, Size], chosen: Assignment) -> Iterator[Assignment]:
    def ordinary(changed: Assignment) -> dict[Any, int]:
        found = ((x, number(size, {**chosen, **changed})) for x, size in meanings.items())
        return {x: 1 if size is None else max(size, 0) for x, size in found}

    yield (usual := ordinary({}))
    namesakes: dict[Dim, list[Any]] = defaultdict(list)
    for symbol, size in meanings.items():
        namesakes[size].append(symbol)
    for size, alike in namesakes.items():
        # Sizes that follow from this one, such as `past + tokens`, may follow either of its values.
        single = ordinary({size: 1}) if size in chosen else usual
        for apart in _subsets(alike):
            for start in (usual, single | {x: usual[x] for x in alike}):
                yield start | dict.fromkeys(apart, 1)
            yield usual | {x: usual[x] + 1 for x in apart}
    # A size that is only named by its number may be free to grow by whole heads or blocks.
    yield usual | {x: 2 * size for x, size in usual.items() if sizes.axis_names_in(x) == {str(size)}}
    for symbol in chosen:
        yield ordinary({symbol: 0})


def _subsets(symbols: Sequence[Any]) -> Iterator[list[Any]]:
    """Of many, those in the middle go together. They are the earlier layers', which have had their turn."""
    groups = [[symbol] for symbol in symbols]
    if len(groups) > 2 * _AT_EACH_END + 1:
        groups[_AT_EACH_END:-_AT_EACH_END] = [list(symbols[_AT_EACH_END:-_AT_EACH_END])]
    for count in range(1, len(groups) + 1):
        yield from (list(chain(*some)) for some in combinations(groups, count))
