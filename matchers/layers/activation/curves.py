"""Functions of one float: the operators that they are built from, and the activations that have a name."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from matchers.graph.ops import ARITHMETIC, COPIES, NUMPY, ORDERINGS
from matchers.lazy.expr import Array

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


OPERATORS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(COPIES | {"Dropout"}, lambda x, *_: x),
    **{op: NUMPY[op] for op in ARITHMETIC | ORDERINGS | {"Sum", "Pow", "Max", "Min", "Where"}},
    **{op: NUMPY[op] for op in ("Neg", "Abs", "Sign", "Sqrt", "Reciprocal", "Exp", "Log", "Tanh", "Relu")},
    "Erf": _erf,
    "Sigmoid": _sigmoid,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Clip": lambda x, low=None, high=None: np.clip(x, -np.inf if low is None else low, high),
}


NAMES = ("silu", "gelu", "gelu_tanh", "relu", "relu2")


class Curve(NamedTuple):
    name: str
    """One of NAMES."""
    alpha: float = 1.0
    """silu is `x * sigmoid(alpha * x)`."""

    def __call__(self, x: Array) -> Array:
        if self.name == "silu":
            return np.asarray(x * _sigmoid(self.alpha * x))
        if self.name == "gelu":
            return np.asarray(0.5 * x * (1 + _erf(x / math.sqrt(2))))
        if self.name == "gelu_tanh":
            return np.asarray(0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
        return np.asarray(np.maximum(x, 0) ** (2 if self.name == "relu2" else 1))


# As a share of |x|. Exporters write 0.797885 for the root of 2/pi, and float16 keeps three digits of that.
_TOLERANCE = {ir.DataType.FLOAT: 2e-6, ir.DataType.FLOAT16: 5e-4}

PROBES = np.outer([1, 12], [1.0, -1.0])
"""A few points of every grid. What is no named activation on these is none on the grid."""


def grid(dtype: ir.DataType, constants: Sequence[float]) -> Array:
    """Dense around 0, and through the type's whole range. The first point is 1.

    A constant of the region may be where it changes its course, so the points around each are in too.
    """
    far = np.geomspace(1e-30, float(dtype.max), 280)
    near = [
        number * factor for number in constants if abs(number) < dtype.max for factor in (0.999, 1, 1.001)
    ]
    return np.outer(np.concatenate([[1, 0], np.linspace(0.01, 12, 400), far, near]), [1.0, -1.0])


def identify(x: Array, y: Array, dtype: ir.DataType) -> Curve | None:
    """The named activation that comes nearest to y = f(x), if only the rounding of constants parts them."""
    candidates, share = list(map(Curve, NAMES)), float(y.flat[0] / x.flat[0])
    if 0.51 < share < 0.9999:
        candidates.append(Curve("silu", float(np.float32(math.log(share / (1 - share)) / x.flat[0]))))
    errors = {curve: _error(curve, x, y) for curve in candidates}
    best = min(errors, key=errors.__getitem__)
    if errors.get(Curve("silu"), 1) <= _TOLERANCE[dtype] / 4:
        return Curve("silu")
    return best if errors[best] <= _TOLERANCE[dtype] else None


def _error(curve: Curve, x: Array, y: Array) -> float:
    wanted = curve(x)
    errors = np.abs(y - wanted) / np.maximum(np.maximum(np.abs(x), np.abs(wanted)), 1e-300)
    # Far out, a spelling such as exp(x) / (1 + exp(x)) overflows, and has no value to keep.
    errors[np.isnan(y) & (np.abs(x) > 700)] = 0
    return float(np.nan_to_num(errors, nan=np.inf).max())
