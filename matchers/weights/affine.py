"""The ways to read a lazy tensor as `(codes - zero) * scale + offset`.

Arithmetic with anything else updates the three parameters, and a layout operator moves all four alike.
Whatever is not walked through (shifts, masks, Where) is just a tensor that may be the codes. A reading
is a guess: the block structure, the codes' values and the proof decide whether it holds.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from matchers.lazy.elementwise import FLOAT, FLOAT_TYPES, apply, cast, integer_range
from matchers.lazy.evaluate import Evaluator, slabs
from matchers.lazy.expr import Array, Broadcast, Expr, Layout, Lookup, Map, Window, compact, known, walk
from matchers.weights.levels import SMALLEST_GROUP
from matchers.weights.weight import Floats

# Readings kept per tensor. They are ordered by promise, and real chains need the first or the second.
MOST_READINGS = 8
# A product is taken apart no further than this many steps. What is left of it counts as one term.
_MOST_STEPS = 128
# Within this of 1, a factor takes no ordinary activation out of float32's range.
_LARGEST = 2.0**32


def _scalar(value: float) -> Expr:
    return known(np.array(value, np.float32))


@dataclass(frozen=True)
class Reading:
    """The codes have the tensor's shape. The parameters are float32 and broadcast to it; None is neutral."""

    codes: Expr
    zero: Expr | None = None
    scale: Expr | None = None
    offset: Expr | None = None

    @property
    def is_plain(self) -> bool:
        return self.zero is None and self.scale is None and self.offset is None

    @property
    def dense_parameters(self) -> int:
        return sum(_is_dense(expr, self.codes.size) for expr in (self.zero, self.scale, self.offset) if expr)

    def plus(self, term: Expr) -> "Reading":
        # Before scaling a term belongs to the zero point, which so stays an integer where it was one.
        if self.scale is None and self.offset is None:
            return replace(self, zero=apply("Sub", self.zero, term) if self.zero else apply("Neg", term))
        return replace(self, offset=apply("Add", self.offset, term) if self.offset else term)

    def minus(self, term: Expr) -> "Reading":
        return replace(self, zero=term) if self.is_plain else self.plus(apply("Neg", term))

    def times(self, factor: Expr) -> "Reading":
        scale = apply("Mul", self.scale, factor) if self.scale else factor
        return replace(self, scale=scale, offset=self.offset and apply("Mul", self.offset, factor))

    def over(self, divisor: Expr) -> "Reading":
        scale = apply("Div", self.scale or _scalar(1), divisor)
        return replace(self, scale=scale, offset=self.offset and apply("Div", self.offset, divisor))


def moved(parts: Sequence[Reading], move: Callable[[Sequence[Expr]], Expr]) -> Reading:
    """Apply a layout operator to the codes and to each parameter."""

    def field(exprs: Sequence[Expr | None], neutral: float) -> Expr | None:
        if not any(exprs):
            return None
        pairs = zip(exprs, parts, strict=True)
        return move([_shaped(expr or _scalar(neutral), part.codes) for expr, part in pairs])

    return Reading(
        move([part.codes for part in parts]),
        field([part.zero for part in parts], 0),
        field([part.scale for part in parts], 1),
        field([part.offset for part in parts], 0),
    )


def _shaped(expr: Expr, like: Expr) -> Expr:
    return expr if expr.shape == like.shape else Broadcast(expr, like.shape)


def could_be_codes(expr: Expr, size: int) -> bool:
    """Whether at least one stored bit stands behind each of `size` elements."""
    return expr.capacity >= size


def _is_dense(expr: Expr, size: int) -> bool:
    """Whether it may vary too often to be one number per group of `size` elements."""
    return expr.variety * SMALLEST_GROUP > size


def code_operands(expr: Expr) -> Sequence[Expr]:
    """The inputs through which the codes may reach this tensor, the likeliest first."""
    if isinstance(expr, Layout):
        return expr.inputs
    if not isinstance(expr, Map):
        return ()
    floating = expr.dtype in FLOAT_TYPES
    if expr.op == "Cast":
        return expr.inputs if floating or expr.inputs[0].dtype.is_integer() else ()
    if expr.op == "Neg" or (expr.op == "Div" and floating):
        return expr.inputs[:1]
    if expr.op not in ("Add", "Sub", "Mul"):
        return ()
    one_source = expr.inputs[0].source is expr.inputs[1].source
    if expr.op != "Mul" and one_source and all(_is_dense(side, expr.size) for side in expr.inputs):
        return ()  # As in `byte - 16 * high`: unpacking, and no zero point.
    ranked = sorted(expr.inputs, key=lambda side: _promise(side, expr.size), reverse=True)
    return [side for side in ranked if side is ranked[0] or could_be_codes(side, expr.size)]


def is_looked_up(codes: Expr) -> bool:
    """Whether the model itself stores these values as indices into a table, or as 4-bit floats."""
    return any(
        isinstance(expr, Lookup) or expr.dtype == ir.DataType.FLOAT4E2M1
        for expr in walk(codes, code_operands)
    )


def _promise(expr: Expr, size: int) -> tuple[bool, int, int]:
    integers = expr.source is not None and expr.source.dtype.is_integer()
    return integers and could_be_codes(expr, size), expr.capacity, expr.variety


def readings(root: Expr, evaluator: Evaluator) -> list[Reading]:
    found: dict[Expr, list[Reading]] = {}
    for expr in walk(root, code_operands):
        found[expr] = _pruned(list(_readings(expr, found, evaluator)))
    return found[root]


def _pruned(candidates: list[Reading]) -> list[Reading]:
    """A sum of bit planes has a reading for each plane, with the others as a dense zero point. Those go."""
    if len(candidates) <= MOST_READINGS:
        return candidates
    half = MOST_READINGS // 2
    return candidates[:half] + sorted(candidates[half:], key=lambda reading: reading.dense_parameters)[:half]


def _readings(expr: Expr, found: dict[Expr, list[Reading]], evaluator: Evaluator) -> Iterator[Reading]:
    operands = code_operands(expr)
    if isinstance(expr, Layout):
        choices = [found[operand] for operand in operands]
        for index in range(max(map(len, choices))):
            yield moved([choice[min(index, len(choice) - 1)] for choice in choices], expr.applied_to)
        if len(choices) > 1 and any(len(choice) > 1 for choice in choices):
            yield Reading(expr)
    elif isinstance(expr, Map) and expr.op == "Cast" and operands:
        lossless = _keeps_every_value(expr)
        yield from (reading for reading in found[operands[0]] if lossless or not reading.is_plain)
        if not lossless:
            yield Reading(expr)
    elif isinstance(expr, Map) and operands:
        yield from (_through(expr, operands[0], reading) for reading in found[operands[0]])
        yield Reading(expr)
        for operand in operands[1:]:
            yield from (_through(expr, operand, reading) for reading in found[operand])
    else:
        if isinstance(expr, Lookup) and (
            even := _even_table(evaluator.whole(expr.inputs[0]), expr.inputs[1])
        ):
            yield even
        yield Reading(expr)
        if isinstance(expr, Map) and expr.op == "Where" and expr.dtype in FLOAT_TYPES:
            yield from _two_levels(expr)


def _two_levels(choice: Map) -> Iterator[Reading]:
    """`Where(bit, high, low)` is a 1-bit weight, if the levels come per group."""
    bit, high, low = choice.inputs
    if max(high.size, low.size) > 1 and not any(_is_dense(level, choice.size) for level in (high, low)):
        high, low = cast(high, FLOAT), cast(low, FLOAT)
        yield Reading(_shaped(bit, choice), None, apply("Sub", high, low), low)


def _keeps_every_value(conversion: Expr) -> bool:
    source, to = conversion.inputs[0].dtype, conversion.dtype
    if not to.is_integer():
        return True
    (low, high), (least, most) = integer_range(source), integer_range(to)
    return least <= low and high <= most


def _through(expr: Map, operand: Expr, reading: Reading) -> Reading:
    reading = replace(reading, codes=_shaped(reading.codes, expr))
    if expr.op == "Neg":
        return reading.times(_scalar(-1))
    first = operand is expr.inputs[0]
    other = cast(expr.inputs[1 if first else 0], FLOAT)
    if expr.op == "Sub":
        return reading.minus(other) if first else reading.minus(other).times(_scalar(-1))
    return {"Add": reading.plus, "Mul": reading.times, "Div": reading.over}[expr.op](other)


def float_arithmetic(root: Expr) -> frozenset[Expr]:
    """The arithmetic between the likeliest codes and the weight, which the proof does not round."""
    spine = walk(root, lambda expr: code_operands(expr)[: None if isinstance(expr, Layout) else 1])
    return frozenset(expr for expr in spine if isinstance(expr, Map) and expr.op != "Cast")


def _even_table(table: Array, indices: Expr) -> Reading | None:
    """A table of evenly spaced entries is a scale and a zero point in disguise.

    None for a codebook, and for a table of whole numbers, whose entries are codes as they stand.
    """
    if table.dtype.kind in "iubOSU":
        return None
    entries = table.astype(np.float64)
    distinct = np.unique(entries)
    if len(distinct) < 2 or not np.isfinite(distinct).all():
        return None
    span = distinct[-1] - distinct[0]
    count = np.rint(span / np.diff(distinct).min())
    if count > 255 or (count == span and not (distinct % 1).any()):
        return None
    step = span / count
    levels = np.rint((entries - distinct[0]) / step)
    # Loose on purpose: the proof has the last word.
    if np.abs(levels * step + distinct[0] - entries).max() > 0.02 * step:
        return None
    zero = -distinct[0] / step
    zero = round(zero) if abs(zero - round(zero)) < 0.01 else zero
    return Reading(Lookup(known(levels.astype(np.uint8)), indices), _scalar(zero), _scalar(step))


class _Term(NamedTuple):
    expr: Expr
    divides: bool


def without_factor(reading: Reading, evaluator: Evaluator) -> tuple[Reading, Floats] | None:
    """The reading of an [n, k] weight less its factor for each input channel, and that factor, if it has one.

    AWQ and SmoothQuant leave one: the terms of the scale that are the same for every output column.
    """
    n, _ = reading.codes.shape
    if reading.scale is None or n == 1:
        return None
    scale, factor = _split(reading.scale, evaluator)
    if factor is None:
        return None
    magnitudes = np.abs(factor[factor != 0])
    if not ((magnitudes >= 1 / _LARGEST) & (magnitudes <= _LARGEST)).all():
        return None
    if reading.offset is None:
        return replace(reading, scale=scale), factor
    # An offset that was added after the factor, or that has another, cannot follow.
    offset, its_own = _split(reading.offset, evaluator)
    if its_own is None or not np.array_equal(its_own, factor):
        return None
    return replace(reading, scale=scale, offset=offset), factor


def _split(parameter: Expr, evaluator: Evaluator) -> tuple[Expr, Floats | None]:
    moving: list[_Term] = []
    staying: list[_Term] = []
    for term in _terms(parameter):
        (moving if _follows_k_alone(term.expr, evaluator) else staying).append(term)
    if not moving:
        return parameter, None
    row = evaluator.window(_product(moving, parameter), Window(0, 0, 1))[0]
    return _product(staying, parameter), np.array(row, np.float32)


def _terms(product: Expr) -> list[_Term]:
    """Each in the product's own shape: the moves that stand above a term are applied to it alone."""
    terms: list[_Term] = []
    # With each term, the layout operators and broadcasts between it and the product, the innermost first.
    stack: list[tuple[Expr, bool, tuple[Expr, ...]]] = [(product, False, ())]
    steps = 0
    while stack:
        expr, divides, above = stack.pop()
        steps += 1
        if steps <= _MOST_STEPS and _passes_a_product(expr):
            for place, operand in reversed(list(enumerate(expr.inputs))):
                inverts = isinstance(expr, Map) and (expr.op, place) in (("Div", 1), ("Reciprocal", 0))
                stack.append((operand, divides != inverts, (expr, *above)))
        else:
            terms.append(_Term(reduce(_moved, above, cast(expr, FLOAT)), divides))
    return terms


def _passes_a_product(expr: Expr) -> bool:
    if isinstance(expr, Map):
        floats = all(each.dtype in FLOAT_TYPES for each in (expr, *expr.inputs))
        # In 16 bits these round the product. The proof says whether that matters.
        return floats and expr.op in ("Mul", "Div", "Reciprocal", "Cast")
    return isinstance(expr, Layout) and len(expr.inputs) == 1


def _moved(term: Expr, step: Expr) -> Expr:
    return step.applied_to([term]) if isinstance(step, Layout) else _shaped(term, step)


def _follows_k_alone(term: Expr, evaluator: Evaluator) -> bool:
    row = evaluator.window(term, Window(0, 0, 1))
    if (row == row[0, 0]).all():
        return False
    return all((compact(evaluator.window(term, window)) == row).all() for window in slabs(*term.shape))


def _product(terms: Sequence[_Term], like: Expr) -> Expr:
    result: Expr = Broadcast(known(np.array(1, np.float32)), like.shape)
    for term in terms:
        result = apply("Div" if term.divides else "Mul", result, term.expr)
    return result
