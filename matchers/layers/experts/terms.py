"""The algebra of a trace. A whole row of features is one element, which says what it is a function of.

An element is a number, a stored matrix or vector, or a Sum. Rows that are multiplied by 0 drop out of it.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from matchers.layers.activation.curves import OPERATORS, Curve

# The steps of a function, counting each as often as it is read. A GELU that spells out its erf has 200.
_LARGEST = 1000


class Untraceable(Exception):
    """The message says what the node does, as the end of a sentence."""


@dataclass(frozen=True)
class Stored:
    """One of the matrices or vectors that a constant holds, or that a low-bit node multiplies by."""

    source: ir.Value
    """The constant, or that node's output."""
    index: int
    shape: tuple[int, ...]
    has_bias: bool = False


@dataclass(frozen=True, eq=False)
class Function:
    """Of a token's row. Equal functions of one input are one object.

    input(value), product(row, Stored, is it stored as [inputs, outputs]), bias(row, Stored),
    columns(row, range), or an elementwise operator or a Curve with rows and numbers.
    """

    op: str | Curve
    args: tuple[Any, ...]
    width: int
    products: int = 0
    """The most on any path from the input."""
    size: int = 1
    _made: dict[Any, "Function"] = field(default_factory=dict, repr=False)

    @property
    def is_elementwise(self) -> bool:
        return self.op not in ("input", "product", "bias", "columns")

    def then(self, op: str | Curve, args: tuple[Any, ...], width: int = 0) -> "Function":
        """`args` has this function among it."""
        if (made := self._made.get((op, args))) is None:
            read = [each for each in args if isinstance(each, Function)]
            products = max(each.products for each in read) + (op == "product")
            if (size := 1 + sum(each.size for each in read)) > _LARGEST:
                raise Untraceable("ends more steps than an expert has")
            made = self._made[op, args] = Function(op, args, width or self.width, products, size)
        return made

    def columns(self, some: range) -> "Function":
        if not self.is_elementwise:
            return self.then("columns", (self, some), len(some))
        args = tuple(each.columns(some) if isinstance(each, Function) else each for each in self.args)
        return next(each for each in args if isinstance(each, Function)).then(self.op, args)


Step = tuple[str, tuple[float | None, ...]]
"""An elementwise operator and its operands, with None for the one that varies."""


class Weight(NamedTuple):
    """An element of a tensor that the router gives, after some steps."""

    source: ir.Value
    place: int
    steps: tuple[Step, ...] = ()


class Part(NamedTuple):
    """`weight * function(inner * row of the token)`. A weight alone has no function."""

    weight: Weight | None
    function: Function | None = None
    token: int = 0
    inner: Weight | None = None


@dataclass(frozen=True, slots=True)
class Sum:
    parts: tuple[Part, ...]

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Stored):
            row = self._plain("adds a bias to a weighted row")
            assert row.function is not None
            return _of(row, row.function.then("bias", (row.function, other)))
        if not isinstance(other, Sum):
            return self if other == 0 else elementwise("Add", self, other)
        if all(map(_is_unfinished, (*self.parts[:1], *other.parts[:1]))):
            return elementwise("Add", self, other)
        return Sum(self.parts + other.parts)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Sum):
            return Sum(tuple(_times(a, b) for a in self.parts for b in other.parts))
        if other in (0, 1):
            return self if other else 0.0
        return Sum(tuple(_scaled(part, float(other)) for part in self.parts))

    __radd__, __rmul__ = __add__, __mul__

    def _plain(self, otherwise: str) -> Part:
        (part, *more) = self.parts
        if more or part.weight is not None or part.function is None:
            raise Untraceable(otherwise)
        return part


def _of(row: Part, function: Function) -> Sum:
    return Sum((Part(row.weight, function, row.token, row.inner),))


def _is_unfinished(part: Part) -> bool:
    """Whether it is a row inside an expert, where an Add belongs to the activation."""
    return part.weight is None and part.function is not None and part.function.products == 1


def _scaled(part: Part, factor: float) -> Part:
    if part.weight is not None:
        return part._replace(weight=_stepped(part.weight, ("Mul", (None, factor))))
    assert part.function is not None
    return part._replace(function=part.function.then("Mul", (part.function, factor)))


def _stepped(weight: Weight, step: Step) -> Weight:
    return weight._replace(steps=(*weight.steps, step))


def _times(a: Part, b: Part) -> Part:
    if a.weight is not None and b.weight is not None:
        raise Untraceable("multiplies two weights")
    if a.function is None or b.function is None:
        row = b if a.function is None else a
        return Part(a.weight or b.weight, row.function, row.token, row.inner)
    if a[2:] != b[2:]:
        raise Untraceable("mixes the rows of different tokens")
    return Part(a.weight or b.weight, a.function.then("Mul", (a.function, b.function)), *a[2:])


def elementwise(op: str | Curve, *args: Any) -> Any:
    """Any operator that is not linear. An operand that is left out is None."""
    sums = [each for each in args if isinstance(each, Sum)]
    plain: list[Any] = [each if each is None or isinstance(each, Sum) else float(each) for each in args]
    if not sums:
        return float((op if isinstance(op, Curve) else OPERATORS[op])(*plain))
    (first, *more) = sums[0].parts
    if first.weight and first.function is None and not more and len(sums) == 1 and None not in args:
        if isinstance(op, Curve):
            raise Untraceable("is an activation of the weights")
        step = op, tuple(each if isinstance(each, float) else None for each in plain)
        return Sum((Part(_stepped(first.weight, step)),))
    rows = [each._plain("is not linear, and comes after the weights") for each in sums]
    if any(row[2:] != first[2:] for row in rows):
        raise Untraceable("mixes the rows of different tokens")
    assert first.function is not None
    read = tuple(each.parts[0].function if isinstance(each, Sum) else each for each in plain)
    return _of(first, first.function.then(op, read))


def product(row: Any, matrix: Stored, inputs_first: bool) -> Any:
    if not isinstance(row, Sum):
        if row != 0 or matrix.has_bias:
            raise Untraceable("multiplies a row that is no token's")
        return 0.0
    parts = []
    for weight, function, token, inner in row.parts:
        if function is None:
            raise Untraceable("multiplies a row that is no token's")
        if function.op == "input" and len(row.parts) == 1:
            weight, inner = None, weight
        if matrix.has_bias and (weight is not None or len(row.parts) > 1):
            raise Untraceable("adds a bias to a weighted row")
        result = function.then("product", (function, matrix, inputs_first), matrix.shape[inputs_first])
        parts.append(Part(weight, result, token, inner))
    return Sum(tuple(parts))


def columns(row: Any, some: range) -> Any:
    if isinstance(row, Stored):
        raise Untraceable("cuts a matrix that was picked")
    if not isinstance(row, Sum):
        return row
    return Sum(tuple(x._replace(function=x.function and x.function.columns(some)) for x in row.parts))
