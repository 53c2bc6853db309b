"""Chooses the open sizes of a model's inputs so that the graph's own equations between sizes hold."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import Any

import numpy as np
import sympy
from numpy.typing import NDArray

from fuser.registry import ordinary_shapes
from fuser.run.measured import MeasuredModel
from matchers.shapes.equations import Equation
from matchers.shapes.sizes import Broadcast, Least, NotBelowZero, Quotient, product, symbols_of

Axis = tuple[str, int]  # an input's name, and the number of its axis

_CANDIDATES = np.arange(1, 1 << 15)
# A stride lets a few neighbouring sizes give the same result. An equation with more solutions is a limit.
_MOST_NEIGHBOURS = 32
_FUNCTIONS: dict[type, Callable[..., Any]] = {
    sympy.Add: lambda *terms: sum(terms),
    sympy.Mul: lambda *factors: reduce(np.multiply, factors),
    sympy.Pow: np.power,
    Quotient: lambda a, b: a // np.maximum(b, 1),
    Least: np.minimum,
    NotBelowZero: lambda size: np.maximum(size, 0),
    Broadcast: lambda *sizes: reduce(lambda a, b: np.where(a == 1, b, a), sizes),
}


class SizeSolver:
    def __init__(self, measured: MeasuredModel) -> None:
        self._symbols = {
            (value.name or "", index): size
            for value in measured.model.graph.inputs
            for index, size in enumerate(measured.shapes.fact(value).dims or ())
            if isinstance(size, sympy.Symbol)
        }
        axes = {symbol: axis for axis, symbol in self._symbols.items()}
        self._about: dict[Axis, list[tuple[Equation, set[Axis]]]] = defaultdict(list)
        for equation in _equations(measured):
            symbols = symbols_of(equation.left) | symbols_of(equation.right)
            if symbols <= axes.keys():  # the others hold a size that only a run can tell
                involved = {axes[symbol] for symbol in symbols}
                for axis in involved:
                    self._about[axis].append((equation, involved))

    def unknowns(self, axis: Axis, known: Mapping[Axis, int]) -> list[set[Axis]]:
        """For each equation about this axis, the axes in it that have no size yet."""
        return [{each for each in involved if each not in known} for _, involved in self._about[axis]]

    def choose(self, axes: Collection[Axis], wish: int, known: Mapping[Axis, int]) -> int:
        """One size for all of `axes`: `wish`, unless the equations that hold no other unknown rule it out."""
        found = {
            equation: involved
            for axis in axes
            for equation, involved in self._about[axis]
            if all(each in known or each in axes for each in involved)
        }

        def sides(equation: Equation, size: Any) -> tuple[Any, Any]:
            values = {self._symbols[axis]: known.get(axis, size) for axis in found[equation]}
            return _evaluate(equation.left, values), _evaluate(equation.right, values)

        def allows_wish(equation: Equation) -> bool:
            left, right = sides(equation, wish)
            return bool(left == right or (equation.broadcast and 1 in (left, right)))

        allowed = {equation for equation in found if allows_wish(equation)}
        if len(allowed) == len(found):
            return wish
        solutions = {equation: np.equal(*sides(equation, _CANDIDATES)) for equation in found}
        exact = {equation for equation, fits in solutions.items() if 0 < fits.sum() <= _MOST_NEIGHBOURS}
        # The branches of an If may each want another size, so it is enough to please one.
        if any(np.equal(*sides(equation, wish)) for equation in exact):
            return wish
        broken = [fits for equation, fits in solutions.items() if equation not in allowed and fits.any()]
        return _best(np.sum(broken, axis=0)) if broken else wish


def _equations(measured: MeasuredModel) -> list[Equation]:
    """With those of ordinary use, in which more sizes are known, and that a Reshape keeps every entry."""
    ordinary = ordinary_shapes(measured.model)
    reshapes = (node for node in measured.model.graph if node.op_type == "Reshape")
    shapes = dict.fromkeys(
        (ordinary.fact(x.inputs[0]).dims, ordinary.fact(x.outputs[0]).dims) for x in reshapes
    )
    sides = ((Counter(before), Counter(after)) for before, after in shapes if before and after)
    counts = ((product((a - b).elements()), product((b - a).elements())) for a, b in sides)
    kept = (Equation(a, b, False) for a, b in counts if a is not None and b is not None and a != b)
    return list(dict.fromkeys([*measured.shapes.equations, *ordinary.equations, *kept]))


def _best(votes: NDArray[Any]) -> int:
    """Among neighbours the roundest is the intended one: 224 for a ViT, where 225 would do as well."""
    best = _CANDIDATES[votes == votes.max()]
    if len(best) > _MOST_NEIGHBOURS:
        return int(best[-1] if best[0] == 1 else best[0])
    return int(best[np.argmax(best & -best)])


def _evaluate(size: Any, values: Mapping[Any, Any]) -> Any:
    """With numpy, so that all candidates are tried at once."""
    if isinstance(size, int) or size.is_Integer:
        return int(size)
    if size.is_Symbol:
        return values[size]
    return _FUNCTIONS[type(size)](*(_evaluate(part, values) for part in size.args))
