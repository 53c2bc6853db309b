"""Norm, Activation and Rotary, which work on each row of the last axis by itself."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@np.errstate(all="ignore")
def norm(
    x: Array,
    gain: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    centred: int = 0,
    epsilon: float = 0.0,
    offset: float = 0.0,
    floor: float = 0.0,
) -> tuple[Array, Array]:
    """Give the RMS norm or layer norm of `x + residual`, and that sum."""
    total = x if residual is None else x + residual
    values, size = total.astype(np.float32), x.shape[-1]
    if centred:
        values = values - values.sum(-1, keepdims=True) / size
    square = (values * values).sum(-1, keepdims=True) / size
    y = values / np.maximum(np.sqrt(square + epsilon) + offset, floor)
    if gain is not None:
        y = y * gain
    if bias is not None:
        y = y + bias
    return y.astype(x.dtype), total


@np.errstate(all="ignore")
def activation(
    x: Array, up: Array | None = None, *, function: str, alpha: float = 1.0, halves: int = 0
) -> Array:
    """Give `function(x) * up`. With `halves` the last axis of `x` is [gate, up] (1) or [up, gate] (2)."""
    if halves:
        x, up = np.split(x, 2, axis=-1)[:: 1 if halves == 1 else -1]
    gate = x.astype(np.float64)
    if function == "silu":
        y = gate / (1 + np.exp(-alpha * gate))
    elif function == "gelu":
        y = gate * np.vectorize(math.erfc, [np.float64])(-gate / math.sqrt(2)) / 2
    elif function == "gelu_tanh":
        y = gate / (1 + np.exp(-math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)))
    else:
        y = np.maximum(gate, 0) ** {"relu": 1, "relu2": 2}[function]
    y = y.astype(np.float32)
    return np.asarray(y if up is None else y * up, x.dtype)


@np.errstate(all="ignore")
def rotary(
    x: Array, cos: Array, sin: Array, *, width: int, interleaved: int = 0, broadcast: int = 0
) -> Array:
    """Turn pairs of the first `width` features. The tables have an entry per pair or per feature."""
    first = slice(0, width, 2) if interleaved else slice(0, width // 2)
    second = slice(1, width, 2) if interleaved else slice(width // 2, width)

    def paired(table: Array) -> tuple[Array, Array]:
        return (table[..., first], table[..., second]) if table.shape[-1] == width else (table, table)

    (cos_a, cos_b), (sin_a, sin_b) = paired(cos), paired(sin)
    a, b = x[..., first].astype(np.float32), x[..., second].astype(np.float32)
    rows = np.broadcast_shapes(*(each.shape[:-1] for each in ((x, cos, sin) if broadcast else (x,))))
    y = np.broadcast_to(x, (*rows, x.shape[-1])).copy()
    y[..., first] = a * cos_a - b * sin_a
    y[..., second] = b * cos_b + a * sin_b
    return y
