"""The steps between the first product and the softmax, folded into the form that a fused node has."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from matchers.graph.refusals import Refusal
from matchers.layers.attention.core import Bias, Factor, Masking, Select


class Tanh:
    pass


Step = Masking | Factor | Tanh | float
"""A number is a constant factor."""


def folded(steps: Sequence[Step], at: ir.Node) -> tuple[float, list[Factor], float, list[Masking]]:
    """The scale, the other factors, the cap and the maskings."""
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
