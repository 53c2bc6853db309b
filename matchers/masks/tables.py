"""A mask of queries x keys as a formula over tensors that have only one of the two axes.

The two may meet in comparisons of integers, such as `key <= query`. With n such tests, the mask is a table of
2^n rows, which its own elementwise nodes compute. Nothing is assumed of the values that those read.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import onnx_ir as ir
import sympy
from numpy.typing import NDArray

from matchers.graph.constants import fixed_array
from matchers.graph.ops import BROADCASTS, CASTS, COMPARISONS, RESHAPES, describe, op_of, operand, operands
from matchers.graph.refusals import Refusal
from matchers.layers.analysis import Analysis
from matchers.masks.bounds import exact
from matchers.masks.elements import ANY_RUN, ElementReader, scatters_in_place
from matchers.shapes import sizes
from matchers.shapes.sizes import Dim

BATCH, HEADS, QUERIES, KEYS = range(4)
BOOL, INT64 = ir.DataType.BOOL, ir.DataType.INT64
_MOST_STEPS = 600
_LARGEST = 1 << 60
"""A larger number could overflow on the other side of its comparison."""
_KEY = sympy.Symbol("key", integer=True, nonnegative=True)
_ELEMENTWISE = BROADCASTS | CASTS | {"Identity", "Not", "Neg", "Abs", "Clip", "IsInf", "IsNaN"}
_PLACES = (ir.DataType.INT32, INT64)

Axes: TypeAlias = tuple[int | None, ...]
"""For each axis of a tensor, that of the scores. None for one of length 1."""


class Cut(NamedTuple):
    """A Slice of the queries or the keys, from and to tensors of one element."""

    axis: int
    start: ir.Value
    end: ir.Value


class Margins(NamedTuple):
    """The keys that a Concat puts before and after a tensor."""

    before: Dim
    after: Dim


class Count(NamedTuple):
    """0, 1, ... up to a size."""

    size: Dim


@dataclass(frozen=True)
class Side:
    """A tensor that lacks the axis of the queries or that of the keys."""

    source: ir.Value | Count
    axes: Axes
    cuts: tuple[Cut | Margins, ...] = ()
    dims: Mapping[int | None, Dim] = field(default_factory=dict, compare=False)
    """By their axes, once it is cut."""


@dataclass(frozen=True)
class Number:
    value: float
    dtype: ir.DataType


@dataclass(frozen=True)
class Length:
    size: Dim


Sum: TypeAlias = tuple[tuple[int, Side], ...]
"""Of integers, each with a factor of 1 or -1."""


@dataclass(frozen=True)
class Test:
    """marks < bounds + offset, of which only the marks depend on the key."""

    marks: Sum
    bounds: Sum
    offset: int = 0


@dataclass(frozen=True)
class Step:
    """An elementwise operator."""

    op: str
    operands: tuple["Term | None", ...]
    attributes: tuple[tuple[str, Any], ...] = ()


Term: TypeAlias = Side | Number | Length | Test | Step


def tests_in(term: Term | None) -> Iterator[Test]:
    if isinstance(term, Test):
        yield term
    for each in term.operands if isinstance(term, Step) else ():
        yield from tests_in(each)


def lengths_in(term: Term | None, axis: int) -> Iterator[Dim]:
    """The sizes that its tensors have on an axis. The mask may have been repeated to others."""
    if isinstance(term, Side):
        yield from sizes.members(term.dims.get(axis, 1))
    parts = [side for _, side in (*term.marks, *term.bounds)] if isinstance(term, Test) else ()
    for each in term.operands if isinstance(term, Step) else parts:
        yield from lengths_in(each, axis)


class _Slice(NamedTuple):
    axis: int
    cut: Cut | Margins
    whole: Dim
    part: Dim
    is_prefix: bool
    """It leaves a length of 1 as it is, unless it gives nothing."""


@dataclass(frozen=True)
class _Place:
    """How a tensor comes to lie in the scores."""

    axes: Axes
    slices: tuple[_Slice, ...] = ()
    """The first to be taken comes first."""


@dataclass
class TableReader:
    """Of one attention's masks. It raises a Refusal at the first node that it cannot follow."""

    analysis: Analysis
    attention: ir.Node
    keys: Dim
    crops: bool = False
    """A Slice that cuts a mask to the keys was left to the attention."""
    _crop: ir.Node | None = field(default=None, init=False)
    _steps: int = field(default=0, init=False)

    def read(self, mask: ir.Value) -> Term:
        self._crop = self._last_slice(mask)
        return self._term(mask, _Place(self._laid(mask, (0, 1, 2, 3))))

    def read_counted(self, truth: ir.Value) -> Term:
        """Of three or four axes. It is refused unless the marks of each test rise by 1 from key to key."""
        term = self._term(
            truth, _Place(self._laid(truth, (0, 1, 2, 3) if len(self._dims(truth)) == 4 else (0, 2, 3)))
        )
        if not all(self._counts(test.marks) for test in tests_in(term) if test.marks):
            raise self._refusal(truth)
        return term

    def _counts(self, marks: Sum) -> bool:
        (_, side), *others = marks
        if others or side.cuts or isinstance(source := side.source, Count):
            return not others and not side.cuts
        index = tuple(_KEY if axis == KEYS else None for axis in side.axes)
        first = sizes.subtract(
            exact(ElementReader(self.analysis.exact, ANY_RUN).broadcast(source, index)), _KEY
        )
        return first is not None and _KEY not in sizes.symbols_of(first)

    def _refusal(self, value: ir.Value) -> Refusal:
        node = value.producer()
        source = f"the tensor {value.name!r}" if node is None else describe(node)
        return Refusal("other-operator", node or self.attention, f"it comes from {source}")

    def _dims(self, value: ir.Value) -> tuple[Dim, ...]:
        self._steps += 1
        if (dims := self.analysis.exact.fact(value).dims) is None or self._steps > _MOST_STEPS:
            raise self._refusal(value)
        return tuple(map(sizes.usual, dims))

    def _laid(self, value: ir.Value, axes: Axes) -> Axes:
        """Of an operand that is broadcast."""
        if len(dims := self._dims(value)) > len(axes):
            raise self._refusal(value)
        return tuple(None if size == 1 else axis for size, axis in zip(dims[::-1], axes[::-1], strict=False))[
            ::-1
        ]

    def _inner(self, value: ir.Value, place: _Place) -> _Place:
        return replace(place, axes=self._laid(value, place.axes))

    def _last_slice(self, value: ir.Value) -> ir.Node | None:
        """One after which only single numbers meet the mask, so that all layers can share what it cuts."""
        while (node := value.producer()) is not None and op_of(node) in _ELEMENTWISE:
            if len(read := [x for x in operands(node) if sizes.product(self._dims(x)) != 1]) != 1:
                return None
            value = read[0]
        return node

    def _moved(self, value: ir.Value, place: _Place) -> tuple[ir.Value, _Place] | None:
        """What a node reads, if it only repeats, cuts or copies that, or gives it axes of length 1."""
        if (node := value.producer()) is None or not operands(node):
            return None
        op, source = op_of(node), operands(node)[0]
        if op in ("Identity", "Expand"):
            return source, self._inner(source, place)
        if op == "ScatterND" and scatters_in_place(self.analysis.exact, node):
            return operands(node)[2], self._inner(operands(node)[2], place)
        if op not in RESHAPES | {"Tile", "Slice"}:
            return None
        before, after = self._dims(source), self._dims(value)
        if op == "Slice":
            return self._sliced(node, before, after, place)
        if op == "Tile":
            is_repeat = all(old in (1, new) for old, new in zip(before, after, strict=True))
            return (source, self._inner(source, place)) if is_repeat else None
        old, new = ([x for x in dims if x != 1] for dims in (before, after))
        # The count of elements stays, so if all axes but one keep their length, that one does too.
        if len(old) != len(new) or sum(a != b for a, b in zip(old, new, strict=True)) > 1:
            return None
        axes = (axis for axis, size in zip(place.axes, after, strict=True) if size != 1)
        return source, replace(place, axes=tuple(None if size == 1 else next(axes) for size in before))

    def _sliced(
        self, node: ir.Node, before: Sequence[Dim], after: Sequence[Dim], place: _Place
    ) -> tuple[ir.Value, _Place] | None:
        analysis, (source, *limits) = self.analysis, operands(node)
        axes = analysis.ints(node, 3)
        if (
            len(limits) < 2
            or axes is None
            or set(analysis.ints(node, 4) or [1] * (len(node.inputs) < 5)) != {1}
        ):
            return None
        if before == after:
            return source, place
        if self._dims(limits[0]) != (1,):
            return None
        own = (axes or [0])[0]
        if (axis := place.axes[own]) not in (QUERIES, KEYS) or axis is None:
            return None
        start, end = ((analysis.exact.fact(x).items or [None])[0] for x in limits[:2])
        is_prefix = start == 0 and not isinstance(end, float) and sizes.never_negative(end)
        if node is self._crop and is_prefix and axis == KEYS and sizes.usual(end) == self.keys:
            self.crops = True
            return source, self._inner(source, place)
        cut = _Slice(axis, Cut(axis, *limits[:2]), before[own], after[own], is_prefix)
        return source, _Place(self._laid(source, place.axes), (cut, *place.slices))

    def _side(self, source: ir.Value | Count, place: _Place) -> Side:
        dims = dict(zip(place.axes, source if isinstance(source, Count) else self._dims(source), strict=True))
        cuts = []
        for each in (each for each in place.slices if each.axis in dims):
            if dims[each.axis] == each.whole:
                dims[each.axis] = each.part
            elif not each.is_prefix:
                raise Refusal(
                    "unknown-shape", self.attention, "a part of it may be broadcast before it is cut"
                )
            cuts.append(each.cut)
        return Side(source, place.axes, tuple(cuts), dims)

    def _term(self, value: ir.Value, place: _Place) -> Term:
        node, dtype = value.producer(), self.analysis.dtype(value)
        if QUERIES not in place.axes:
            return self._side(value, place)
        if (found := self._moved(value, place)) is not None:
            return self._term(*found)
        if KEYS not in place.axes and dtype == BOOL and HEADS not in place.axes:
            reader = ElementReader(self.analysis.exact, ANY_RUN)
            if (truth := reader.broadcast(value, (None,) * len(place.axes))) in (0, 1):
                return Number(truth == 1, BOOL)
            return Test((), ((1, self._side(value, place)),))
        if (array := fixed_array(value)) is not None and dtype is not None:
            return self._stored(value, array, dtype, place)
        if node is None or dtype is None:
            raise self._refusal(value)
        if (op := op_of(node)) == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            return Number(0 if fill is None else fill.numpy().item(), dtype)
        if op == "Trilu" and place.axes[-2:] == (QUERIES, KEYS):
            return self._triangle(node, dtype, place)
        if op in COMPARISONS and (compared := self._compared(node, place)) is not None:
            return compared
        if op == "Concat" and place.axes[node.attributes.get_int("axis", 0)] == KEYS:
            return self._joined(node, dtype, place)
        # A row that no query gets could divide by zero.
        if op not in _ELEMENTWISE or (op in ("Div", "Mod") and dtype.is_integer()):
            raise self._refusal(value)
        if op in CASTS:
            return Step("Cast", (self._operand(operands(node)[0], place),), (("to", int(dtype)),))
        terms = tuple(None if x is None else self._operand(x, place) for x in node.inputs)
        return Step(op, terms, tuple((name, x.value) for name, x in node.attributes.items()))

    def _operand(self, value: ir.Value, place: _Place) -> Term:
        if (number := self.analysis.constant(value, 1)) is not None and number.size == 1:
            return Number(number.item(), ir.DataType.from_numpy(number.dtype))
        return self._term(value, self._inner(value, place))

    def _joined(self, node: ir.Node, dtype: ir.DataType, place: _Place) -> Term:
        axis, parts = node.attributes.get_int("axis", 0), list[tuple[Dim, Term]]()
        total, start = self._dims(node.outputs[0])[axis], cast(Dim, 0)
        for part in operands(node):
            end = sizes.add(start, length := self._dims(part)[axis])
            margins = _Slice(KEYS, Margins(start, sizes.subtract(total, end)), length, total, False)
            parts.append((start := end, self._operand(part, replace(place, slices=(margins, *place.slices)))))
        key, (_, term) = self._side(Count(total), replace(place, axes=(KEYS,))), parts.pop()
        for end, own in reversed(parts):
            term = _chosen(Step("Less", (key, Length(end))), own, term, dtype)
        return term

    def _distance(self, value: ir.Value, place: _Place) -> Sum:
        """The column minus the row."""
        rows, columns = (
            self._side(Count(size), replace(place, axes=(axis,)))
            for size, axis in zip(self._dims(value)[-2:], (QUERIES, KEYS), strict=True)
        )
        return (1, columns), (-1, rows)

    def _triangle(self, node: ir.Node, dtype: ir.DataType, place: _Place) -> Term:
        beyond, shift = self._distance(node.outputs[0], place), operand(node, 1)
        if shift is not None:
            beyond += ((-1, Side(shift, (None,) * len(self._dims(shift)))),)
        inside = _below(_negated(beyond) if node.attributes.get_int("upper", 1) else beyond, 1)
        return _chosen(inside, self._operand(operands(node)[0], place), Number(0, dtype), dtype)

    def _stored(self, value: ir.Value, array: NDArray[Any], dtype: ir.DataType, place: _Place) -> Term:
        """One number in a band around the diagonal, and another outside it."""
        if [x for x in place.axes if x is not None] != [QUERIES, KEYS] or not array.size:
            raise self._refusal(value)
        square = array.squeeze()
        inside = square == square[0, 0]
        if inside.all():
            return Number(square[0, 0].item(), dtype)
        rows, columns = square.shape
        below, above = (int(np.append(edge, False).argmin()) for edge in (inside[:, 0], inside[0]))
        band = np.tri(rows, columns, above - 1, bool) & ~np.tri(rows, columns, -below, bool)
        other = square.flat[inside.argmin()]
        if array.shape[-2:] != square.shape or not np.array_equal(
            square, np.where(band, square[0, 0], other)
        ):
            raise self._refusal(value)
        distance = self._distance(value, place)
        edges = [(distance, above, columns), (_negated(distance), below, rows)]
        test = reduce(_both, (_below(form, limit) for form, limit, most in edges if limit < most))
        return _chosen(test, Number(square[0, 0].item(), dtype), Number(other.item(), dtype), dtype)

    def _compared(self, node: ir.Node, place: _Place) -> Term | None:
        """None unless it compares sums of integers in which the queries and the keys meet."""
        op, pair = op_of(node), operands(node)
        a, b = pair[::-1] if op.startswith("Greater") else pair
        limit = int(op.endswith("OrEqual"))
        if op != "Equal":  # |x| < b is two tests, and a < |x| is their opposite.
            for own, other, within in ((a, b, limit), (b, a, 1 - limit)):
                if (absolute := own.producer()) is not None and op_of(absolute) == "Abs":
                    x, y = (self._sum(v, self._inner(v, place)) for v in (operands(absolute)[0], other))
                    if x is None or y is None:
                        return None
                    near = _both(*(_below(each + _negated(y), within) for each in (x, _negated(x))))
                    return near if own is a else Step("Not", (near,))
        x, y = (self._sum(v, self._inner(v, place)) for v in (a, b))
        if x is None or y is None:
            return None
        form = x + _negated(y)
        return _below(form, limit) if op != "Equal" else _both(_below(form, 1), _below(_negated(form), 1))

    def _sum(self, value: ir.Value, place: _Place) -> Sum | None:
        if self.analysis.dtype(value) not in _PLACES or HEADS in place.axes:
            return None
        if abs(self.analysis.scalar(value) or 0) > _LARGEST:
            return None
        if QUERIES not in place.axes or KEYS not in place.axes:
            return ((1, self._side(value, place)),)
        if (found := self._moved(value, place)) is not None:
            return self._sum(*found)
        if (node := value.producer()) is None or (op := op_of(node)) not in ("Add", "Sub", "Neg", "Cast"):
            return None
        *first, last = (self._sum(x, self._inner(x, place)) for x in operands(node))
        if last is None or None in first or (op == "Cast" and self.analysis.dtype(value) != INT64):
            return None
        return (first[0] or () if first else ()) + (_negated(last) if op in ("Sub", "Neg") else last)


def _negated(form: Sum) -> Sum:
    return tuple((-factor, side) for factor, side in form)


def _both(a: Term, b: Term) -> Term:
    return Step("And", (a, b))


def _chosen(condition: Term, yes: Term, no: Term, dtype: ir.DataType) -> Term:
    """onnxruntime has no Where for booleans."""
    if dtype != BOOL:
        return Step("Where", (condition, yes, no))
    return Step("Or", (_both(condition, yes), _both(Step("Not", (condition,)), no)))


def _below(form: Sum, limit: int) -> Term:
    """form < limit. The marks keep their sign, as the kernel is quickest where they rise."""
    marks = tuple(each for each in form if KEYS in each[1].axes)
    if marks and marks[0][0] < 0:
        return Step("Not", (_below(_negated(form), 1 - limit),))
    return Test(marks, _negated(tuple(each for each in form if each not in marks)), limit)
