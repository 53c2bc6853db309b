"""Concrete shapes for a model's inputs, such that batch, sequence, cache and mask agree.

Each open axis has a size that its kind suggests. It gets that size unless the graph needs another.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import sympy
from numpy.typing import NDArray

from fuser.errors import FuserError
from fuser.registry import ordinary_shapes
from fuser.run.inputs.given import Shape
from fuser.run.measured import MeasuredModel
from matchers.interface.inputs import Input, InputKind
from matchers.interface.states import StateKind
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

_MEANINGS = ("batch", "sequence", "encoded", "past", "total", "capacity")  # in the order of their settling
_STATE_LENGTHS = {StateKind.GROWING: "past", StateKind.STATIC: "capacity", StateKind.CROSS: "encoded"}
_SPARE_PLACES = 3

_IMAGE_SIDE = 224
_SAMPLES = 16000  # a second of sound; a stack of strided convolutions leaves nothing of a short signal
_WHISPER_FRAMES = 3000
_TAIL = 4  # the positions in a convolution's state


@dataclass(frozen=True)
class StepSizes:
    batch: int
    sequence: int
    past: int = 0
    encoded: int = 16
    capacity: int = 0  # the places in a cache that does not grow; 0 for a few more than the tokens

    @property
    def total(self) -> int:
        return self.past + self.sequence


class SizeSolver:
    def __init__(self, measured: MeasuredModel) -> None:
        self._interface = measured.interface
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

    def resolve(self, wanted: StepSizes, given: dict[str, Shape]) -> tuple[StepSizes, dict[str, Shape]]:
        """The sizes nearest to `wanted` that the model and the given shapes allow, and the inputs' shapes."""
        # The tokens say what the batch and the sequence are, and the other inputs follow them.
        specs = sorted(
            (spec for spec in self._interface.inputs if not spec.optional or spec.name in given),
            key=lambda spec: spec.kind not in (InputKind.TOKENS, InputKind.EMBEDDED),
        )
        known = {(spec.name, axis): size for spec in specs for axis, size in _fixed(spec, given).items()}
        for spec in specs:
            if (state := spec.state) and state.window and state.axis is not None:
                known.setdefault((spec.name, state.axis), state.window + _SPARE_PLACES)
        meanings = {(spec.name, axis): each for spec in specs for axis, each in _axis_meanings(spec).items()}
        sizes = _fitted(wanted, meanings, known, has_past=self._interface.is_decoder)
        for meaning in _MEANINGS:
            axes = [axis for axis, each in meanings.items() if each == meaning]
            for axis in axes:
                if axis not in known:
                    known[axis] = self._choose([axis], getattr(sizes, meaning), known)
                    if axis == axes[0] and meaning != "total":
                        sizes = replace(sizes, **{meaning: known[axis]})
        self._settle_the_rest(specs, sizes, known)
        ranks = {spec.name: len(given.get(spec.name, spec.dims or ())) for spec in specs}
        return sizes, {name: tuple(known[name, axis] for axis in range(rank)) for name, rank in ranks.items()}

    def _settle_the_rest(self, specs: list[Input], sizes: StepSizes, known: dict[Axis, int]) -> None:
        declared = {(spec.name, axis): dim for spec in specs for axis, dim in enumerate(spec.dims or ())}
        by_name = {spec.name: spec for spec in specs}
        names = ((x.name, axis, dim) for x in specs for axis, dim in enumerate(x.value.shape or ()))
        forced = ((getattr(dim, "value", None), declared[name, axis]) for name, axis, dim in names)
        named = {name: size for name, size in forced if name and isinstance(size, int)}
        pending = sorted((axis for axis in declared if axis not in known), key=lambda axis: axis[1] > 0)
        settled = [axis for axis in declared if axis in known]
        while pending:
            for axis in settled:
                if isinstance(name := declared[axis], str):
                    named.setdefault(name, known[axis])
            settled = self._next_axes(pending, known)
            first = settled[0]
            wish = _hinted(declared[first], named)
            wish = _guess(by_name[first[0]], first[1], sizes.batch, sizes.sequence) if wish is None else wish
            known |= dict.fromkeys(settled, self._choose(settled, wish, known))
            pending = [axis for axis in pending if axis not in known]

    def _next_axes(self, pending: list[Axis], known: dict[Axis, int]) -> list[Axis]:
        """One axis, or those of one input that only an equation between them decides: an image is square."""
        first = pending[0]
        unknowns = self._unknowns(first, known)
        if first[1] == 0 or {first} in unknowns:
            return [first]
        for axis in pending[1:]:
            if {axis} in self._unknowns(axis, known):
                return [axis]
        together = (axes for axes in unknowns if all(name == first[0] for name, _ in axes))
        return sorted(next(together, {first}))

    def _unknowns(self, axis: Axis, known: Mapping[Axis, int]) -> list[set[Axis]]:
        """For each equation about this axis, the axes in it that have no size yet."""
        return [{each for each in involved if each not in known} for _, involved in self._about[axis]]

    def _choose(self, axes: Collection[Axis], wish: int, known: Mapping[Axis, int]) -> int:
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
        return _best(np.sum(broken, axis=0), wish) if broken else wish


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


def _best(votes: NDArray[Any], wish: int) -> int:
    """Of many sizes the nearest. Among neighbours the roundest is intended: 224 for a ViT, and not 225."""
    best = _CANDIDATES[votes == votes.max()]
    if len(best) > _MOST_NEIGHBOURS:
        return int(best[np.argmin(np.abs(best - wish))])
    return int(best[np.argmax(best & -best)])


def _evaluate(size: Any, values: Mapping[Any, Any]) -> Any:
    """With numpy, so that all candidates are tried at once."""
    if isinstance(size, int) or size.is_Integer:
        return int(size)
    if size.is_Symbol:
        return values[size]
    return _FUNCTIONS[type(size)](*(_evaluate(part, values) for part in size.args))


def _fixed(spec: Input, given: dict[str, Shape]) -> dict[int, int]:
    if spec.name in given:
        return dict(enumerate(given[spec.name]))
    if spec.dims is None:
        raise FuserError(f"input {spec.name!r} declares no shape: give one with --input-shapes or --inputs")
    return {axis: dim for axis, dim in enumerate(spec.dims) if isinstance(dim, int)}


def _fitted(
    wanted: StepSizes, meanings: dict[Axis, str], known: dict[Axis, int], *, has_past: bool
) -> StepSizes:
    fixed: dict[str, int] = {}
    for axis, meaning in meanings.items():
        if axis in known:
            fixed.setdefault(meaning, known[axis])
    if not has_past:
        fixed["past"] = 0
    if (total := fixed.pop("total", None)) is not None:
        new = total - fixed["past"] if "past" in fixed else min(wanted.sequence, total)
        fixed.setdefault("past", max(total - fixed.setdefault("sequence", max(new, 1)), 0))
    sizes = replace(wanted, **fixed)
    return replace(sizes, capacity=sizes.capacity or sizes.total + _SPARE_PLACES)


def _axis_meanings(spec: Input) -> dict[int, str]:
    """The attribute of StepSizes that each understood axis stands for."""
    dims = spec.dims or ()
    last = len(dims) - 1
    match spec.kind:
        case InputKind.TOKENS if len(dims) <= 2:
            return {0: "batch", 1: "sequence"} if last else {0: "sequence"}
        case InputKind.POSITIONS:
            return {last - 1: "batch", last: "sequence"} if last else {0: "sequence"}
        case InputKind.EMBEDDED:
            return {0: "batch", 1: "sequence"}
        case InputKind.ENCODED:
            return {0: "batch", 1: "encoded"}
        case InputKind.LENGTHS | InputKind.LAST_KEYS if dims:
            return {0: "batch"}
        case InputKind.MASK if len(dims) <= 2 or spec.masking.attends:
            found = {last: "encoded" if spec.masks_encoder else "capacity" if spec.masks_buffer else "total"}
            # A fixed 1 on these axes is broadcast, and says nothing about the batch or the sequence.
            if last >= 1 and dims[0] != 1:
                found[0] = "batch"
            if last >= 2 and dims[-2] != 1:
                found[last - 1] = "sequence"
            return found
        case InputKind.STATE if (state := spec.state) and (length := state.axis) is not None:
            found = {} if state.window else {length: _STATE_LENGTHS[state.kind]}
            batch = int(len(dims) == 5 or length == 0)  # [2, batch, ...] holds both keys and values
            return found if len(dims) == 3 and isinstance(dims[batch], int) else {batch: "batch", **found}
    return {}


def _hinted(declared: int | str | None, named: dict[str, int]) -> int | None:
    """What a name says: it is another axis's too, or a number such as "2", or a sum of those."""
    if not isinstance(declared, str):
        return None
    terms = [declared] if declared in named else re.split(r"\s*\+\s*", declared)
    values = [int(term) if term.isdecimal() else named.get(term) for term in terms]
    return None if None in values else sum(value or 0 for value in values)


def _guess(spec: Input, axis: int, batch: int, sequence: int) -> int:
    """A size for an axis that nothing determines."""
    dims = spec.dims or ()
    if axis == 0 and len(dims) > 1:
        return batch
    if spec.kind is InputKind.BEAMS:
        return 1  # made-up rows are no beams of one input
    if spec.state and spec.state.axis is None:
        return _TAIL
    if axis == len(dims) - 1 and spec.name == "input_features":
        return _WHISPER_FRAMES
    if axis == len(dims) - 1 and (spec.is_signal or spec.name == "input_values"):
        return _SAMPLES
    if len(dims) != 4:
        return sequence
    if spec.kind is InputKind.MASK and axis == 1:
        return 1  # it is broadcast over the heads
    if dims[3] in (1, 3):  # an image with its channels last
        return _IMAGE_SIDE
    if isinstance(dims[3], int):  # a stack of feature vectors, or an image of fixed width
        return 3
    return 3 if axis == 1 else _IMAGE_SIDE
