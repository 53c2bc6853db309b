"""A TiledAttention node as the core of a match, so that it can take over more of what lies around it."""

import onnx_ir as ir

from fuser.layers.attention.signature import In, Settings
from fuser.operators.layer import given
from matchers.layers.analysis import Analysis, operands
from matchers.layers.attention.core import Bias, Core, Masking, Select
from matchers.layers.attention.sides import side_of
from matchers.layers.named_axes import Axis, Placed, flat, new_axis
from matchers.shapes import sizes


def core_of(analysis: Analysis, node: ir.Node) -> Core | None:
    """None for a node that has its cache or its rotary inside already, or whose mask counts positions."""
    settings = Settings.of(node)
    if len(node.inputs) > In.KEEP + 1 or settings.crop or settings.keep_first or settings.causal:
        return None
    values = operands(node)[:3]
    query, key, value = (analysis.known_dims(each, node) for each in values)
    widths = [
        dims[-1] if len(dims) == 4 else sizes.ratio(dims[-1], settings.kv_heads) for dims in (key, value)
    ]
    if widths[0] is None or widths[1] is None or not query[0] == key[0] == value[0]:
        return None
    batch, kv_heads, group, tokens, keys, features, value_features = map(
        new_axis, (query[0], settings.kv_heads, settings.group, query[-2], key[-2], widths[0], widths[1])
    )
    heads = flat(kv_heads, group)

    def placed(value: ir.Value, own: Axis, positions: Axis, last: Axis) -> Placed:
        by_heads = len(analysis.known_dims(value, node)) == 4
        return Placed(value, (batch, own, positions, last) if by_heads else (batch, positions, (*own, *last)))

    maskings: list[Masking] = []
    if (bias := given(node, In.BIAS)) is not None:
        maskings.append(Bias(side_of(analysis, bias, (batch, heads, tokens, keys), node, keys)))
    if (keep := given(node, In.KEEP)) is not None:
        maskings.append(
            Select(side_of(analysis, keep, (batch, heads, tokens, keys), node, keys), True, settings.fill)
        )
    return Core(
        [node],
        placed(values[0], heads, tokens, features),
        placed(values[1], kv_heads, keys, features),
        placed(values[2], kv_heads, keys, value_features),
        placed(node.outputs[0], heads, tokens, value_features),
        keys,
        features,
        settings.scale,
        settings.softcap,
        maskings,
        guard=bool(settings.guard),
    )
