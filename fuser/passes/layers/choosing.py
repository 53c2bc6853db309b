"""Which operator a target has for one of our layer nodes."""

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.layers.attention.stock import fallback
from fuser.operators.checks import type_name
from fuser.operators.operator import LayerOperator
from fuser.registry import OPERATORS, operator_of
from fuser.targets import LayerForm, Profile


def operators_for(
    node: ir.Node, dtype: ir.DataType, profile: Profile, opset: int, traits: frozenset[str]
) -> list[LayerOperator]:
    """Those that the profile lists as no slower than standard operators, the fastest first."""
    own, costs = operator_of(node), {}
    assert isinstance(own, LayerOperator)
    for operator in OPERATORS.values():
        if not isinstance(operator, LayerOperator) or operator.kind != own.kind:
            continue
        early = (operator.name, profile.runtime) == ("LayerNormalization", "onnxruntime")
        if (operator.since or 0) > opset and not early:
            continue
        can_be_written = profile.tiled if operator.domain == DOMAIN else operator.emit is not None
        support = profile.operator(operator.name, type_name(dtype))
        if not can_be_written or support is None or support.cost > 1 or not operator.takes(node, dtype):
            continue
        falls_back = operator.emit is not None and fallback.is_needed(node, profile)
        if falls_back and not fallback.is_possible(node, profile):
            continue
        if profile.allows(LayerForm(operator.name, type_name(dtype), traits)):
            costs[operator] = support.cost
    return sorted(costs, key=costs.__getitem__)
