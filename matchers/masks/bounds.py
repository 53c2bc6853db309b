"""Arithmetic on what is known of one element: an integer's exact formula, or else an interval.

A formula is a polynomial over symbols that are never negative, as a size is. A truth value is 0 or 1.
"""

from math import inf, isnan
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir
import sympy

from matchers.shapes import sizes
from matchers.shapes.sizes import Size

_LONGEST = float(1 << 31)
"""No size, place or count is larger."""


class Interval(NamedTuple):
    low: float
    high: float


class Shown(int):
    """The 1 of a padding mask, which a graph may tell from larger entries."""


Element: TypeAlias = Size | Interval
ANY, EITHER = Interval(-inf, inf), Interval(0, 1)


def exact(element: Element) -> Size | None:
    return None if isinstance(element, Interval) else element


def interval(element: Element) -> Interval:
    if isinstance(element, Interval):
        return element
    if isinstance(element, int):
        return Interval(element, element)
    number, rest = element.as_coeff_Add()
    terms = [
        float(factor) * _LONGEST ** sum(map(int, term.as_powers_dict().values()))
        for term, factor in rest.as_coefficients_dict().items()
    ]
    return Interval(*(float(number) + sum(end(term, 0) for term in terms) for end in (min, max)))


def hull(*elements: Element) -> Element:
    """One of them."""
    if len(set(elements)) == 1:
        return elements[0]
    return between([end for element in elements for end in interval(element)])


def add(a: Element, b: Element) -> Element:
    if (total := sizes.add(exact(a), exact(b))) is not None:
        return total
    return between([x + y for x, y in zip(interval(a), interval(b), strict=True)])


def multiply(a: Element, b: Element) -> Element:
    if (product := sizes.multiply(exact(a), exact(b))) is not None:
        return sizes.plain(sympy.expand_mul(product)) or 0
    if ANY in (a, b):
        return ANY
    return between([x * y for x in interval(a) for y in interval(b)])


def subtract(a: Element, b: Element) -> Element:
    return add(a, multiply(-1, b))


def at_most(a: Element, b: Element) -> Element:
    a, b = (Interval(1, inf) if isinstance(each, Shown) else each for each in (a, b))
    if exact(a) is not None and exact(b) is not None:
        a, b = subtract(a, b), 0
    if ANY in (a, b):  # It may be NaN.
        return EITHER
    a, b = interval(a), interval(b)
    return 1 if a.high <= b.low else 0 if a.low > b.high else EITHER


def equal(a: Element, b: Element) -> Element:
    if interval(a) == interval(b) == (1, 1):
        return 1
    return least(at_most(a, b), at_most(b, a))


def choose(condition: Element, yes: Element, no: Element) -> Element:
    return yes if condition == 1 else no if condition == 0 else hull(yes, no)


def negate(truth: Element) -> Element:
    return choose(truth, 0, 1)


def least(a: Element, b: Element) -> Element:
    if at_most(a, b) == 1:
        return a
    return b if at_most(b, a) == 1 else Interval(*map(min, interval(a), interval(b)))


def greatest(a: Element, b: Element) -> Element:
    return multiply(-1, least(multiply(-1, a), multiply(-1, b)))


def typed(element: Element, dtype: ir.DataType | None) -> Element:
    """As a tensor of that type holds it. Rounding keeps the order, so it keeps the bounds."""
    low, high = interval(element)
    if dtype is None or not (dtype.is_floating_point() or dtype.is_integer()):
        return negate(equal(element, 0)) if dtype == ir.DataType.BOOL else ANY
    if dtype.is_floating_point():
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = between(np.array([low, high]).astype(dtype.numpy()).astype(float).tolist())
        return element if isinstance(element, Shown) else rounded
    if exact(element) is not None and dtype in (ir.DataType.INT32, ir.DataType.INT64):
        return element
    if low < dtype.min or high > dtype.max:
        return Interval(float(dtype.min), float(dtype.max))
    if exact(element) is not None:
        return element
    return int(low) if int(low) == int(high) else Interval(int(low), int(high))


def between(ends: list[float]) -> Interval:
    return ANY if any(map(isnan, ends)) else Interval(min(ends), max(ends))
