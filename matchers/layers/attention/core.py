"""The core of an attention: from the operands of its first product to the result of its second."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from matchers.graph.refusals import Refusal
from matchers.layers.attention.side_inputs import SideInput
from matchers.layers.named_axes import Axis, NamedTensor


@dataclass(frozen=True)
class Factor:
    """A tensor that scales the scores alike for all keys, so that it can scale the queries instead."""

    side: SideInput
    op: str
    """Mul or Div."""


@dataclass(frozen=True)
class Bias:
    """`scores + side * factor`"""

    side: SideInput
    factor: float = 1.0
    hides: bool = True
    """It may be a mask, and so be infinite or as low as its type goes."""


@dataclass(frozen=True)
class Select:
    """`scores` where the side equals `keeps`, and elsewhere `fill`."""

    side: SideInput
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
    query: NamedTensor
    key: NamedTensor
    value: NamedTensor
    result: NamedTensor
    keys: Axis
    """What the softmax runs over."""
    features: Axis
    """What the first product sums over."""
    scale: float = 1.0
    softcap: float = 0.0
    """The scaled scores go through `softcap * tanh(. / softcap)`."""
    maskings: Sequence[Masking] = ()
    """In the order in which they apply, after the cap."""
    sinks: SideInput | None = None
    guard: bool = False
    """Probabilities that are NaN become 0."""
    gain: float = 1.0
    """The result is multiplied by it."""
    overflows: bool = False
    """The original subtracts no maximum, so it has a result only for small scores."""
    factors: Sequence[Factor] = ()


class Tanh:
    pass


Step = Masking | Factor | Tanh | float
"""A number is a constant factor."""


def folded(steps: Sequence[Step], at: ir.Node) -> tuple[float, list[Factor], float, list[Masking]]:
    """The steps before a softmax as a fused node has them: the scale, other factors, the cap and maskings."""
    scale, cap, factors = 1.0, None, []
    maskings: list[Masking] = []
    for step in steps:
        if isinstance(step, float):
            scale, cap = (scale * step, None) if cap is None else (scale, cap * step)
            maskings = [_scaled(masking, step, at) for masking in maskings]
        elif not isinstance(step, Tanh | Factor):
            maskings.append(step)
        elif maskings or cap is not None:
            done = "capped" if isinstance(step, Tanh) else "multiplied by a tensor"
            raise Refusal("other-operator", at, f"its scores are {done} after they are masked or capped")
        elif isinstance(step, Factor):
            factors.append(step)
        else:
            cap = 1.0
    return (scale, factors, 0.0, maskings) if cap is None else (scale * cap, factors, abs(cap), maskings)


def _scaled(masking: Masking, factor: float, at: ir.Node) -> Masking:
    if isinstance(masking, Bias):
        return replace(masking, factor=masking.factor * factor)
    if isinstance(masking, Select):
        return replace(masking, fill=masking.fill * factor)
    if factor != 1:
        raise Refusal("other-operator", at, "its scores are scaled after they are clipped")
    return masking
