"""The core of an attention: from the operands of its first product to the result of its second."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from matchers.layers.attention.sides import Side
from matchers.layers.axes import Axis, Placed


@dataclass(frozen=True)
class Bias:
    """`scores + side * factor`"""

    side: Side
    factor: float = 1.0


@dataclass(frozen=True)
class Select:
    """`scores` where the side equals `keeps`, and elsewhere `fill`."""

    side: Side
    keeps: bool
    fill: float


@dataclass(frozen=True)
class Floor:
    """`max(scores, least)`, for a number so low that only a mask reaches it."""

    least: float


Masking = Bias | Select | Floor


@dataclass(frozen=True)
class Core:
    nodes: Sequence[ir.Node]
    """Nothing outside may read what these give, but for the result."""
    query: Placed
    key: Placed
    value: Placed
    result: Placed
    keys: Axis
    """What the softmax runs over."""
    features: Axis
    """What the first product sums over."""
    scale: float = 1.0
    softcap: float = 0.0
    """The scaled scores go through `softcap * tanh(. / softcap)`."""
    maskings: Sequence[Masking] = ()
    """In the order in which they apply, after the cap."""
    sinks: Side | None = None
    guard: bool = False
    """Probabilities that are NaN become 0."""
