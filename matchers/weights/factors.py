"""A factor for each input channel, as AWQ and SmoothQuant leave on a weight.

x @ (W * f[:, None])  ->  (x * f) @ W

A reading's scale is a product. The terms of it that are the same for every output column are the factor.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from matchers.lazy.elementwise import FLOAT, FLOAT_TYPES, apply, cast
from matchers.lazy.evaluate import Evaluator, slabs
from matchers.lazy.expr import Broadcast, Expr, Layout, Map, Window, compact, known
from matchers.weights.affine import Reading
from matchers.weights.weight import Floats

# A product is taken apart no further than this many steps. What is left of it counts as one term.
_MOST_STEPS = 128
# Within this of 1, a factor takes no ordinary activation out of float32's range.
_LARGEST = 2.0**32


class _Term(NamedTuple):
    expr: Expr
    divides: bool


def without_factor(reading: Reading, evaluator: Evaluator) -> tuple[Reading, Floats] | None:
    """The reading of an [n, k] weight less its factor, and the factor. None if it has none."""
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
    if isinstance(step, Layout):
        return step.applied_to([term])
    return term if term.shape == step.shape else Broadcast(term, step.shape)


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
