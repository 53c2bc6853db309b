"""How many tokens it takes to get past every constant that a count meets, such as an expert's capacity.

A count is a size, a position, or anything that is computed from one.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import CASTS, GATHERS, MEASURES, MOVES, op_of, operands
from matchers.graph.refusals import Refusal
from matchers.layers.analysis import Analysis
from matchers.layers.experts.trace import Trace

_COUNTING = MEASURES | {"Range", "NonZero", "CumSum", "ReduceSum", "ScatterElements", "ScatterND", "MatMul"}
_WIDE = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.BOOL)
_LARGEST_CONSTANT, _NO_LIMIT = 1 << 20, 2**31 - 1


class _Count(NamedTuple):
    reach: float = 0
    """The farthest constant that it has met, in tokens."""
    unit: int = 1
    """It may take so many tokens to change it by 1."""


def farthest_limit(analysis: Analysis, trace: Trace, nodes: Sequence[ir.Node]) -> int:
    counts: dict[ir.Value, _Count] = {}
    cuts: list[float] = []
    for node in nodes:
        op, read = op_of(node), trace.reads[node]
        for value in (x for x in read if x.producer() not in trace.reads):
            if items := analysis.ordinary.fact(value).items:
                counts[value] = _Count(max((x for item in items for x in _integers(item)), default=0))
        data = _data(analysis, node)
        met = [counts[x] for x in data if x in counts]
        count = _Count(*map(max, zip(_Count(), *met, strict=True)))
        if op in ("Slice", "TopK") and _cuts_open_axis(analysis, node):
            cuts += _numbers(analysis, trace, operands(node)[1:], counts)
        if op == "TopK":
            counts[node.outputs[1]] = count
        if not trace.known[node.outputs[0]].has_terms and (met or op in _COUNTING):
            others = data if met and op != "Concat" else ()
            count = _meeting(op, count, _numbers(analysis, trace, others, counts))
            counts |= dict.fromkeys(node.outputs, count)
            if op in CASTS and analysis.dtype(node.outputs[0]) not in _WIDE:
                raise Refusal("unsupported-type", node, "it counts tokens in a type that holds few")
    return ceil(max([0, *cuts, *map(max, counts.values())]))


def _data(analysis: Analysis, node: ir.Node) -> list[ir.Value]:
    """The operands that the numbers in its result come from. Part of a constant stands for its place."""
    op, given = op_of(node), operands(node)
    if op in MEASURES | {"ConstantOfShape"}:
        return []
    if op in GATHERS | {"Slice"} and analysis.dag.is_constant(given[0]):
        return given
    return given[:1] if op in MOVES - {"Concat"} | GATHERS | {"TopK"} else given


def _meeting(op: str, count: _Count, numbers: Sequence[float]) -> _Count:
    largest, unit = max(numbers, default=0) * count.unit, count.unit
    if op in ("Mul", "Div"):
        fractions = [Fraction(x).limit_denominator(_LARGEST_CONSTANT) for x in numbers]
        unit *= max([1, *(x.denominator if op == "Mul" else x.numerator for x in fractions)])
    return _Count(count.reach + largest if op in ("Add", "Sub") else max(count.reach, largest), unit)


def _numbers(
    analysis: Analysis, trace: Trace, values: Sequence[ir.Value], counts: dict[ir.Value, _Count]
) -> list[float]:
    """The magnitudes in those values that are no counts."""
    found = []
    for value in (x for x in values if x not in counts):
        known = trace.known.get(value)
        array = analysis.constant(value, _LARGEST_CONSTANT) if known is None else known.array
        if array is not None and array.dtype != object:
            found += [x for x in np.abs(np.unique(array).astype(np.float64)).tolist() if x < _NO_LIMIT]
    return found


def _integers(size: Any) -> Iterator[int]:
    """Those in an open size, but for its factors."""
    for part in getattr(size, "args", ()):
        yield from [abs(int(part))] * (not size.is_Mul) if part.is_Integer else _integers(part)


def _cuts_open_axis(analysis: Analysis, node: ir.Node) -> bool:
    dims = analysis.dims(operands(node)[0]) or ()
    axes = [node.attributes.get_int("axis", -1)] if op_of(node) == "TopK" else analysis.ints(node, 3)
    return not axes or not dims or not all(isinstance(dims[axis], int) for axis in axes)
