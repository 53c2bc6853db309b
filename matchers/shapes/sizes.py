"""Arithmetic on sizes. A size is an int, or a sympy polynomial over the open axes of the model's inputs.

What a polynomial cannot say (a minimum, a rounded division, a broadcast) is one of the functions below.
sympy's own Min, Max and floor take milliseconds each. Like the symbols, these are never negative, so a
polynomial with no negative coefficient is not negative either.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import sha256
from math import prod
from typing import Any, NamedTuple, TypeAlias

import sympy

Size: TypeAlias = int | sympy.Expr
Dim: TypeAlias = Size | None
"""None where nothing is known."""

# Past this many terms and factors an expression is forgotten, or a chain of Muls could double it each time.
_LARGEST = 200
# Past this many it becomes one symbol, as each layer's cache would add to the size of all after it.
_LONG, _LONG_IF_EMPTY = 120, 48
# So does a broadcast of more sizes than this. A layer is checked with each subset of them at 1.
_MOST_MEMBERS = 4
remembered = lru_cache(1 << 16, typed=True)
"""A model is inferred again after each pass, and sympy's own cache holds the sizes of only a few layers."""


class _Parts(NamedTuple):
    length: int
    symbols: frozenset[Any] = frozenset()
    functions: frozenset[Any] = frozenset()


@remembered
def _parts(size: Any) -> _Parts:
    """From those of the arguments, where sympy would walk the whole expression each time."""
    if size is None or isinstance(size, int):
        return _Parts(1)
    if size.is_Symbol:
        return _Parts(1, frozenset([size]))
    inner = list(map(_parts, size.args))
    return _Parts(
        1 + sum(each.length for each in inner),
        frozenset().union(*(each.symbols for each in inner)),
        frozenset([size] if size.is_Function else ()).union(*(each.functions for each in inner)),
    )


def symbol(place: tuple[int, int], declared: str | None) -> Any:
    """The size of one axis of one value. Sizes that share a declared name are still two symbols."""
    return sympy.Symbol(f"{place[0]:07}.{place[1]:02}:{declared or ''}", integer=True, nonnegative=True)


def derived(name: Any, mark: str) -> Any:
    """A new symbol in whose terms another is written. It has the same place and declared name."""
    return sympy.Symbol(name.name.replace(":", f"{mark}:", 1), integer=True, nonnegative=True)


def symbols_of(size: Dim) -> frozenset[Any]:
    return _parts(size).symbols


def quotients_in(size: Dim) -> set[Any]:
    return {each for each in _parts(size).functions if type(each) is Quotient}


@remembered
def guards_in(size: Dim) -> frozenset[Any]:
    return frozenset(each.args[0] for each in _parts(size).functions if type(each) is IfEmpty)


@remembered
def usual(size: Dim) -> Dim:
    """The size in a run in which no tensor is empty."""
    if size is None or isinstance(size, int) or not guards_in(size):
        return size
    if isinstance(size, IfEmpty):
        return usual(plain(size.args[2]))
    parts = list(map(usual, size.args))
    return None if None in parts else plain(size.func(*parts))


def axis_names_in(size: Dim) -> set[str]:
    return {each.name.partition(":")[2] for each in symbols_of(size)}


def is_polynomial(size: Dim) -> bool:
    return size is not None and not _parts(size).functions


@remembered
def spelled(size: Dim) -> int | str | None:
    """The size as a model can declare it: a number, the name that the inputs give it, or nothing."""
    guarded, size = guards_in(size), usual(size)
    if size is None or isinstance(size, int):
        return None if guarded else size
    parts = size.args if isinstance(size, Broadcast) else [size]
    names = axis_names_in(size)
    return (names.pop() or None) if len(names) == 1 and all(part.is_Symbol for part in parts) else None


def plain(size: Any) -> Dim:
    """In the one form in which equal sizes compare equal."""
    return size if size is None or isinstance(size, int) else _expanded(size)


@remembered
def _expanded(size: Any) -> Dim:
    if _longer(size, _LARGEST):
        return None
    if (size.is_Mul or size.is_Pow) and any(x.as_base_exp()[0].is_Add for x in size.args):
        size = size.expand(deep=False)
    return int(size) if size.is_Integer else size


def _longer(size: Any, most: int) -> bool:
    return _parts(size).length > most


@remembered
def add(a: Dim, b: Dim) -> Dim:
    return None if a is None or b is None else plain(a + b)


@remembered
def subtract(a: Dim, b: Dim) -> Dim:
    return None if a is None or b is None else plain(a - b)


@remembered
def multiply(a: Dim, b: Dim) -> Dim:
    return None if a is None or b is None else plain(a * b)


def product(sizes: Iterable[Dim]) -> Dim:
    """The numbers come last, so that tensors with the same open sizes share the work."""
    factors = list(sizes)
    total: Dim = 1
    for size in factors:
        if not isinstance(size, int):
            total = multiply(total, size)
    return multiply(total, prod(size for size in factors if isinstance(size, int)))


@remembered
def never_negative(size: Dim) -> bool:
    if size is None or isinstance(size, int):
        return size is not None and size >= 0
    return all(factor >= 0 for factor in size.as_coefficients_dict().values())


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b for all inputs."""
    return never_negative(subtract(b, a))


@remembered
def ratio(a: Dim, b: Dim) -> Dim:
    """a / b if that is a polynomial with whole coefficients, and else None."""
    if a is None or b is None or b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    fraction = sympy.sympify(a) / b
    found = sympy.cancel(fraction) if isinstance(b, sympy.Add) else fraction
    found = sympy.expand_mul(found, deep=False)
    terms = found.as_coefficients_dict()
    whole = all(factor.is_Integer and sympy.denom(term) == 1 for term, factor in terms.items())
    return plain(found) if whole else None


@remembered
def quotient(a: Dim, b: Dim) -> Dim:
    """a // b, where neither is negative."""
    if a is None or b is None or b == 0:
        return None
    return plain(Quotient(a, b))


@remembered
def least(a: Dim, b: Dim) -> Dim:
    """Of two sizes that are not negative."""
    return None if a is None or b is None else plain(Least(a, b))


@remembered
def not_below_zero(size: Dim) -> Dim:
    return None if size is None else plain(NotBelowZero(size))


@remembered
def broadcast(a: Dim, b: Dim) -> Dim:
    """The size of an axis where two meet. Either may turn out to be 1, so they are not taken as equal."""
    if a == 1 or a == b:
        return b
    if b == 1:
        return a
    if isinstance(a, int) and isinstance(b, int):
        raise ValueError(f"the sizes {a} and {b} do not broadcast")
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    return None if a is None or b is None else plain(Broadcast(a, b))


def members(size: Dim) -> list[Dim]:
    """The sizes that it is a broadcast of."""
    parts = size.args if isinstance(size, Broadcast) else getattr(size, "members", ())
    return [x for part in sorted(parts, key=digest) for x in members(plain(part))] or [size]


@remembered
def shortened(size: Dim) -> Dim:
    """A long size as one symbol, if possible only for the runs in which a tensor is empty."""
    if not isinstance(size, Broadcast | IfEmpty):
        return size
    parts = size.args if isinstance(size, Broadcast) else ()
    if len(parts) <= _MOST_MEMBERS and not _longer(size, _LONG_IF_EMPTY if guards_in(size) else _LONG):
        return size
    short = Merged(f"merged.{digest(size)}:{spelled(size) or ''}")
    short.members = frozenset(parts).union(*(x.members for x in parts if isinstance(x, Merged)))
    guards = [usual(guard) for guard in guards_in(size)]
    if not guards or not all(
        isinstance(x, sympy.Expr) and not _longer(x, _LONG_IF_EMPTY // 2) for x in guards
    ):
        return short
    guard = sympy.Mul(*{x for each in guards for x in sympy.Mul.make_args(each) if x.free_symbols})
    if guard.has(sympy.Add) or (common := shortened(usual(size))) is None:
        return short
    found = IfEmpty(guard, short, common)
    return short if _longer(found, _LONG) else plain(found)


@remembered
def digest(size: Any) -> str:
    """The same in every run, which a hash is not, and far quicker than the size's text."""
    text = " ".join([size.func.__name__, *map(digest, size.args)]) if size.args else str(size)
    return sha256(text.encode()).hexdigest()[:16]


def substituted(size: Dim, values: Mapping[Any, Size]) -> Dim:
    """With the given symbols replaced."""
    if size is None or isinstance(size, int) or values.keys().isdisjoint(symbols_of(size)):
        return size
    rule = {each: sympy.sympify(values[each]) for each in symbols_of(size) if each in values}
    return plain(sympy.expand_mul(size.xreplace(rule)))


class Quotient(sympy.Function):  # type: ignore[misc]  # sympy has no types
    @classmethod
    def eval(cls, a: Any, b: Any) -> Any:
        if a.is_Integer and b.is_Integer:
            return a // b if b else None
        if (exact := ratio(plain(a), plain(b))) is not None:
            return sympy.sympify(exact)
        if not b.is_Integer or b < 1:
            return None
        # (2 * n + 1) // 2, as in a chunk of an even size.
        rest, multiple = a.as_coeff_Add()
        if rest and (whole := ratio(plain(multiple), int(b))) is not None:
            return whole + rest // b
        # A stack of strides has one form, however an exporter has simplified it.
        if isinstance(multiple, cls) and multiple.args[1].is_Integer and rest >= 0:
            above, below = multiple.args
            return cls(above + rest * below, below * b)
        return cls(multiple + rest % b, b) + rest // b if rest >= b and never_negative(multiple) else None


class Least(sympy.Function):  # type: ignore[misc]
    @classmethod
    def eval(cls, a: Any, b: Any) -> Any:
        if at_most(a, b) or (isinstance(a, Least) and b in a.args):
            return a
        if at_most(b, a) or (isinstance(b, Least) and a in b.args):
            return b
        return None if a.compare(b) < 0 else cls(b, a)


class NotBelowZero(sympy.Function):  # type: ignore[misc]
    @classmethod
    def eval(cls, size: Any) -> Any:
        if never_negative(plain(size)):
            return size
        return sympy.S.Zero if never_negative(plain(-size)) else None


class Merged(sympy.Symbol):  # type: ignore[misc]
    """Stands for a long size. If that is a broadcast, it has the members."""

    is_integer = is_nonnegative = True
    members: frozenset[Any]


class IfEmpty(sympy.Function):  # type: ignore[misc]
    """`rare` where the guard is 0, and `usual` elsewhere."""

    @classmethod
    def eval(cls, guard: Any, rare: Any, usual: Any) -> Any:
        if guard == 0:
            return rare
        return usual if rare == usual or at_most(1, plain(guard)) else None


class Broadcast(sympy.Function):  # type: ignore[misc]
    """Its arguments are a sorted set, so that meeting the same size again changes nothing."""

    @classmethod
    def eval(cls, *sizes: Any) -> Any:
        members = {part for size in sizes for part in (size.args if isinstance(size, cls) else [size])}
        members.discard(sympy.S.One)
        merged = [x.members for x in members if isinstance(x, Merged)]
        members = {x for x in members if not any(x in each for each in merged)}
        # A table that is cut to the tokens has their number, or the node fails.
        members -= {
            x
            for x in members
            if isinstance(x, Least) and x.args[0].is_Integer and x.args[0] > 1 and x.args[1] in members
        }
        fixed = [size for size in members if size.is_Integer]
        if fixed or len(members) < 2:
            return max(fixed) if fixed else next(iter(members), sympy.S.One)
        ordered = tuple(sorted(members, key=digest))
        return None if ordered == sizes else cls(*ordered)
