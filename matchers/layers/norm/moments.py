"""The algebra of a norm: polynomials in a row `x`, its mean, its mean square, and one divisor.

However a norm is written, its last value comes out as `gain * (x - mean) / divisor + bias`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import sqrt
from typing import NamedTuple

import numpy as np

from matchers.lazy.expr import Array

# Enough for (x - mean)^2, and a bound on the work for anything else.
_MOST_TERMS = 8


class NotANorm(Exception):
    """The value is outside this algebra."""


class Powers(NamedTuple):
    x: int = 0
    mean: int = 0
    square: int = 0
    """The mean of x * x."""
    divisor: int = 0


@dataclass(frozen=True)
class Divisor:
    """`max(sqrt(variance + epsilon) + offset, floor)`. Unless it is centred, the variance is around 0."""

    centred: bool
    epsilon: float = 0.0
    offset: float = 0.0
    floor: float = 0.0


ONE = Powers()


@dataclass(frozen=True, eq=False)
class Moments:
    terms: Mapping[Powers, Array]
    """Each coefficient is one number, or one for each place in the row."""
    divisor: Divisor | None = None

    @classmethod
    def of(
        cls, coefficient: Array | float, powers: Powers = ONE, divisor: Divisor | None = None
    ) -> "Moments":
        return cls({powers: np.asarray(coefficient, np.float64)}, divisor)

    def __add__(self, other: "Moments") -> "Moments":
        for a, b in ((self, other), (other, self)):
            if a.terms.keys() == {Powers(divisor=1)} and b.terms.keys() == {ONE}:
                return a._with_offset(b.number(ONE))
        terms = dict(self.terms)
        for powers, coefficient in other.terms.items():
            terms[powers] = terms.get(powers, 0) + coefficient
        return _tidied(terms, self, other)

    def __mul__(self, other: "Moments") -> "Moments":
        terms: dict[Powers, Array] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                powers = Powers(*(i + j for i, j in zip(left, right, strict=True)))
                terms[powers] = terms.get(powers, 0) + a * b
        return _tidied(terms, self, other)

    def __neg__(self) -> "Moments":
        return self * Moments.of(-1)

    def number(self, powers: Powers) -> float:
        coefficient = self.terms.get(powers, np.zeros(()))
        if coefficient.size != 1:
            raise NotANorm
        return float(coefficient.flat[0])

    def mean(self) -> "Moments":
        total = Moments({})
        for powers in self.terms:
            if powers.x > 2:
                raise NotANorm
            averaged = Powers(
                0, powers.mean + (powers.x == 1), powers.square + (powers.x == 2), powers.divisor
            )
            total += Moments.of(self.number(powers), averaged, self.divisor)
        return total

    def inverse(self) -> "Moments":
        if len(self.terms) != 1:
            raise NotANorm
        ((powers, coefficient),) = self.terms.items()
        if powers._replace(divisor=0) != ONE or not coefficient.all():
            raise NotANorm
        return Moments.of(1 / coefficient, Powers(divisor=-powers.divisor), self.divisor)

    def root(self) -> "Moments":
        factor, divisor = self._as_square()
        return Moments.of(sqrt(factor), Powers(divisor=1), divisor)

    def at_least(self, bound: float) -> "Moments":
        if self.terms.keys() == {Powers(divisor=1)}:
            factor, divisor = self._as_multiple()
            return Moments(self.terms, replace(divisor, floor=max(divisor.floor, bound / factor)))
        factor, divisor = self._as_square()
        if bound <= 0:
            return self
        return Moments.of(
            factor, Powers(divisor=2), replace(divisor, floor=max(divisor.floor, sqrt(bound / factor)))
        )

    def _with_offset(self, offset: float) -> "Moments":
        factor, divisor = self._as_multiple()
        if divisor.floor or offset < 0:
            raise NotANorm
        return Moments(self.terms, replace(divisor, offset=divisor.offset + offset / factor))

    def _as_multiple(self) -> tuple[float, Divisor]:
        if self.divisor is None or (factor := self.number(Powers(divisor=1))) <= 0:
            raise NotANorm
        return factor, self.divisor

    def _as_square(self) -> tuple[float, Divisor]:
        """As a positive number times the square of a divisor."""
        if self.divisor and self.terms.keys() == {Powers(divisor=2)} and self.number(Powers(divisor=2)) > 0:
            return self.number(Powers(divisor=2)), self.divisor
        parts = Powers(square=1), Powers(mean=2), ONE
        factor, centring, epsilon = map(self.number, parts)
        if self.terms.keys() - parts or factor <= 0 or epsilon < 0:
            raise NotANorm
        if centring and not np.isclose(centring, -factor, rtol=1e-6, atol=0):
            raise NotANorm
        return factor, Divisor(bool(centring), epsilon / factor)


def _tidied(terms: Mapping[Powers, Array], *sources: Moments) -> Moments:
    divisors = {source.divisor for source in sources} - {None}
    kept = {powers: np.asarray(coefficient) for powers, coefficient in terms.items() if np.any(coefficient)}
    if len(divisors) > 1 or len(kept) > _MOST_TERMS:
        raise NotANorm
    return Moments(kept, next(iter(divisors), None))
