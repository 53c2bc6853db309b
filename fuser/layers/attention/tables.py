"""Writes a mask as the table that TiledAttention takes, and sums over its keys from such a table."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from fuser.graph.arranging import SizeWriter, Unavailable
from fuser.graph.editing import Patch
from fuser.layers.attention.signature import In
from matchers.graph.refusals import Refusal
from matchers.layers.analysis import Analysis
from matchers.masks.tables import (
    BOOL,
    INT64,
    KEYS,
    Count,
    Cut,
    Length,
    Number,
    Side,
    Sum,
    Term,
    Test,
    tests_in,
)
from matchers.shapes.sizes import Dim, Size, members

MOST_TESTS = 5
_Cutter = Callable[[ir.Value], ir.Value]


class TableWriter:
    """All that it writes has four axes. The rows of a table lie on that of the queries."""

    def __init__(self, analysis: Analysis, patch: Patch, terms: Sequence[Term]) -> None:
        self._analysis, self._patch, self._written = analysis, patch, dict[Term, ir.Value]()
        self._tests = list(dict.fromkeys(test for term in terms for test in tests_in(term)))
        if len(self._tests) > MOST_TESTS:
            raise Refusal("other-function", patch.anchor, "it compares queries and keys in too many ways")
        inputs = analysis.dag.model.graph.inputs
        self.sizes = SizeWriter(patch, [(x, analysis.exact.fact(x).dims or ()) for x in inputs])

    def term(self, term: Term) -> ir.Value:
        if term not in self._written:
            self._written[term] = self._new(term)
        return self._written[term]

    def tables(self, terms: Mapping[In, Term], cropped: _Cutter) -> dict[In, ir.Value]:
        """With the marks and the bounds, which have those of each test along the second axis.

        One mask may be longer than the other. `cropped` cuts their marks to the keys, before those meet.
        """
        tables = {index: self.term(term) for index, term in terms.items()}
        if not self._tests:
            return tables
        bounds = self._stacked([test.bounds for test in self._tests], lambda x: x)
        offsets = self._along(1, [test.offset for test in self._tests], INT64)
        marks = self._stacked(
            [test.marks for test in self._tests], cropped if len(terms) > 1 else lambda x: x
        )
        return tables | {In.MARKS: marks, In.BOUNDS: self._patch.op("Add", bounds, offsets)}

    def repeated(self, value: ir.Value, lengths: Iterable[Dim], after: int) -> ir.Value:
        """Broadcast to each length, on the axis that has so many after it."""
        for size in (size for size in lengths if size != 1):
            value = self._patch.op("Expand", value, self.sizes.shape([self._known(size), *[1] * after]))
        return value

    def count(self, term: Term, keys: Dim) -> ir.Value:
        """For each query, the keys at which a truth holds. The marks must rise by 1 from key to key.

        Each row of the table then holds for one run of keys, which a running sum counts.
        """
        patch, op = self._patch, self._patch.op
        table = patch.cast(self.repeated(self.term(term), members(keys), 0), INT64)
        if not self._tests:
            return patch.with_axes("ReduceSum", table, [KEYS])
        first = zero = patch.ints([0])
        end = length = patch.size(table, KEYS)
        for test in self._tests:
            marks = self._sum(test.marks)
            start = patch.with_axes("ReduceSum", patch.slice(marks, KEYS, 0, 1), [KEYS])
            edge = op("Sub", op("Add", self._sum(test.bounds), patch.ints([test.offset])), start)
            # One mark may serve all keys.
            keys_each = op("Sub", op("Add", length, patch.ints([1])), patch.size(marks, KEYS))
            edge = self._least(op("Mul", self._most(edge, zero), keys_each), length)
            edge = op("Transpose", edge, perm=[0, 1, 3, 2])
            first = op("Where", self.term(test), first, self._most(first, edge))
            end = op("Where", self.term(test), self._least(end, edge), end)
        sums = op("CumSum", op("Pad", table, patch.ints([0, 0, 0, 1, 0, 0, 0, 0])), patch.scalar(KEYS, INT64))
        ends = [self._most(first, end), first]
        shape = op("Shape", op("Add", patch.slice(sums, KEYS, 0, 1), ends[0]))
        sums = op(
            "Expand", sums, op("Where", patch.constant("others", np.arange(4) < KEYS), shape, patch.ints([1]))
        )
        counts = op("Sub", *(op("GatherElements", sums, op("Expand", x, shape), axis=KEYS) for x in ends))
        return op("Transpose", patch.with_axes("ReduceSum", counts, [2]), perm=[0, 1, 3, 2])

    def _least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """Min takes no integers before opset 12."""
        return self._patch.op("Where", self._patch.op("Less", a, b), a, b)

    def _most(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._patch.op("Where", self._patch.op("Less", a, b), b, a)

    @staticmethod
    def _known(size: Dim) -> Size:
        if size is None:
            raise Unavailable
        return size

    def _along(self, axis: int, numbers: Sequence[float], dtype: ir.DataType) -> ir.Value:
        shape = [-1 if place == axis else 1 for place in range(4)]
        return self._patch.constant("mask", np.array(numbers, dtype.numpy()).reshape(shape))

    def _new(self, term: Term) -> ir.Value:
        if isinstance(term, Side):
            return self._side(term)
        if isinstance(term, Length):
            return self._patch.reshape(self.sizes.size(self._known(term.size)), [1] * 4)
        if isinstance(term, Number):
            return self._along(0, [term.value], term.dtype)
        if isinstance(term, Test):
            bit, rows = self._tests.index(term), range(1 << len(self._tests))
            return self._along(2, [row >> bit & 1 for row in rows], BOOL)
        inputs = [None if x is None else self.term(x) for x in term.operands]
        if term.op == "Clip":
            inputs[1:] = [x and self._patch.reshape(x, []) for x in inputs[1:]]
        return self._patch.op(term.op, *inputs, **dict(term.attributes))

    def _side(self, side: Side) -> ir.Value:
        patch, source, axes = self._patch, side.source, side.axes
        value = (
            patch.count(self.sizes.size(self._known(source.size))) if isinstance(source, Count) else source
        )
        if any(axis not in (None, place) for place, axis in enumerate(axes, 4 - len(axes))) or len(axes) > 4:
            if ones := [place for place, axis in enumerate(axes) if axis is None]:
                value = patch.with_axes("Squeeze", value, ones)
            value = patch.unsqueeze(value, [axis for axis in range(4) if axis not in axes])
        elif len(axes) < 4:
            value = patch.unsqueeze(value, range(4 - len(axes)))
        for cut in side.cuts:
            if not isinstance(cut, Cut):
                pads = self.sizes.shape([0, 0, 0, self._known(cut.before), 0, 0, 0, self._known(cut.after)])
                # Pad takes no booleans before opset 13.
                is_truth = not isinstance(source, Count) and self._analysis.dtype(source) == BOOL
                value = patch.op("Pad", patch.cast(value, INT64) if is_truth else value, pads)
                value = patch.cast(value, BOOL) if is_truth else value
                continue
            axis = patch.retype(patch.ints([cut.axis]), INT64, self._analysis.dtype(cut.end) or INT64)
            value = patch.op("Slice", value, cut.start, cut.end, axis)
        return value

    def _sum(self, form: Sum) -> ir.Value:
        total = None
        for factor, side in sorted(form, key=lambda each: -each[0]):
            dtype = INT64 if isinstance(side.source, Count) else self._analysis.dtype(side.source)
            value = self._patch.retype(self.term(side), dtype, INT64)
            if total is None and factor > 0:
                total = value
            else:
                total = self._patch.op("Add" if factor > 0 else "Sub", total or self._sum(()), value)
        return total or self.term(Number(0, INT64))

    def _stacked(self, forms: Sequence[Sum], fitted: _Cutter) -> ir.Value:
        first, *others = dict.fromkeys(forms)
        value = fitted(self._sum(first)) if others else self._sum(first)
        for form in others:
            is_own = self._along(1, [each == form for each in forms], BOOL)
            value = self._patch.op("Where", is_own, fitted(self._sum(form)), value)
        return value
