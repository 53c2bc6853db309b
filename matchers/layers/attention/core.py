"""The core of an attention: from the operands of its first product to the result of its second."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from matchers.layers.attention.sides import Side
from matchers.layers.named_axes import Axis, Placed


@dataclass(frozen=True)
class Factor:
    """A tensor that scales the scores alike for all keys, so that it can scale the queries instead."""

    side: Side
    op: str
    """Mul or Div."""


@dataclass(frozen=True)
class Bias:
    """`scores + side * factor`"""

    side: Side
    factor: float = 1.0
    hides: bool = True
    """It may be a mask, and so be infinite or as low as its type goes."""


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


@dataclass(frozen=True)
class Underflow:
    """No maximum is subtracted before the exponential, so a finite mask acts as an infinite one."""


Masking = Bias | Select | Floor | Underflow
VANISHING = -1e3
"""The exponential of a score this low is 0, also once the largest of any usual scores is subtracted."""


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
    gain: float = 1.0
    """The result is multiplied by it."""
    overflows: bool = False
    """The original subtracts no maximum, so it has a result only for small scores."""
    factors: Sequence[Factor] = ()
