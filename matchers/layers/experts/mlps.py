"""Reads a traced function as an expert: `down(gating(gate(x), up(x)))`."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from matchers.graph.refusals import Refusal
from matchers.layers.activation.curves import OPERATORS, Curve, grid, identify
from matchers.layers.experts.terms import Function, Stored
from matchers.lazy.expr import Array

_FAR, _NEAR = 1e30, 2.0**-10


class Gating(NamedTuple):
    """`curve(clip(gate)) * (clip(up) + up_offset)`"""

    curve: Curve
    gate_min: float = -math.inf
    gate_max: float = math.inf
    up_min: float = -math.inf
    up_max: float = math.inf
    up_offset: float = 0.0


class Linear(NamedTuple):
    """Some outputs of a product, and the same number of each bias's elements."""

    matrix: Stored
    inputs_first: bool
    columns: range
    biases: tuple[tuple[Stored, range], ...] = ()


class Mlp(NamedTuple):
    gate: Linear
    up: Linear | None
    down: Linear
    gating: Gating


def as_slice(some: range) -> slice:
    return slice(some.start, some.stop, some.step)


def read_mlp(function: Function, dtype: ir.DataType) -> Mlp:
    down, inner = _linear(function)
    projections: list[Function] = []
    formula = _formula(inner, projections)
    linears = [_linear(each) for each in projections]
    if len(linears) > 2 or any(source.op != "input" for _, source in linears):
        raise _other_shape()
    if (found := _gating(formula, len(linears), dtype)) is None:
        message = (
            "its experts' activation is none of SiLU, GELU, ReLU and squared ReLU, with or without a gate"
        )
        raise Refusal("other-function", None, message)
    gating, place = found
    return Mlp(linears[place][0], linears[1 - place][0] if len(linears) > 1 else None, down, gating)


def _other_shape() -> Refusal:
    return Refusal("other-function", None, "an expert is more than products with one activation between them")


def _linear(function: Function) -> tuple[Linear, Function]:
    """And what it is applied to."""
    if function.op == "product":
        source, matrix, inputs_first = function.args
        return Linear(matrix, inputs_first, range(function.width)), source
    if function.op not in ("bias", "columns"):
        raise _other_shape()
    (linear, source), more = _linear(function.args[0]), function.args[1]
    if function.op == "bias":
        return linear._replace(biases=(*linear.biases, (more, range(function.width)))), source
    biases = tuple((bias, own[as_slice(more)]) for bias, own in linear.biases)
    return linear._replace(columns=linear.columns[as_slice(more)], biases=biases), source


def _formula(part: Any, variables: list[Function]) -> Any:
    """The elementwise steps as nested tuples, so that the experts' compare equal. A variable is a string."""
    if not isinstance(part, Function):
        return part
    if part.is_elementwise:
        return (part.op, *(_formula(each, variables) for each in part.args))
    variables += [part] * (part not in variables)
    return str(variables.index(part))


def _value(formula: Any, variables: Sequence[Any]) -> Any:
    if not isinstance(formula, tuple):
        return np.asarray(variables[int(formula)]) if isinstance(formula, str) else formula
    op, *args = formula
    return (op if isinstance(op, Curve) else OPERATORS[op])(*(_value(each, variables) for each in args))


def _constants(formula: Any) -> Iterator[float]:
    if isinstance(formula, tuple):
        for each in formula[1:]:
            yield from _constants(each)
    elif isinstance(formula, float):
        yield formula


@lru_cache(maxsize=16)
def _gating(formula: Any, count: int, dtype: ir.DataType) -> tuple[Gating, int] | None:
    """And which variable is the gate. The function is identified by its values, over the whole range."""
    constants = sorted({sign * each for each in _constants(formula) for sign in (1, -1) if abs(each) < _FAR})
    points = grid(dtype, constants).ravel()
    for place in range(count):

        def function(gate: Any, up: Any, place: int = place) -> Array:
            return np.asarray(_value(formula, (gate, up)[:: 1 - 2 * place]), np.float64)

        with np.errstate(all="ignore"):
            if found := _identified(function, points, constants, dtype, is_gated=count > 1):
                return found, place
    return None


def _identified(
    function: Any, points: Array, constants: Sequence[float], dtype: ir.DataType, *, is_gated: bool
) -> Gating | None:
    def limits(along: Any) -> tuple[float, float]:
        """Past which constants the function stays as it is."""
        low = (x for x in reversed(constants) if x < 0 and along(x) == along(-_FAR) != along(x / 2))
        high = (x for x in constants if x > 0 and along(x) == along(_FAR) != along(x / 2))
        return next(low, -math.inf), next(high, math.inf)

    ups, factors, up_limits, offset = np.ones(1), np.ones(1), (-math.inf, math.inf), 0.0
    if is_gated:
        slope = (function(1.0, _NEAR) - function(1.0, -_NEAR)) / (2 * _NEAR)
        offset = float(np.float32(function(1.0, 0.0) / slope))
        up_limits = limits(lambda up: function(1.0, up))
        ups = np.concatenate([[_NEAR], points[::31], points[len(points) - 6 * len(constants) :]])
        factors = np.clip(ups, *up_limits) + offset
    values = np.broadcast_to(function(points[:, None], ups), (len(points), len(ups)))
    along = values[:, 0] / factors[0]
    # The offset was rounded, which shows where the sum is near 0.
    room = 1e-6 * np.abs(along[:, None]) * (np.abs(factors) + abs(offset))
    if not np.all((np.abs(values - along[:, None] * factors) <= room + 1e-300) | np.isnan(along[:, None])):
        return None
    gate_limits = limits(lambda gate: function(gate, ups[0]))
    curve = identify(np.clip(points, *gate_limits), along, dtype)
    return curve and Gating(curve, *gate_limits, *up_limits, offset)
