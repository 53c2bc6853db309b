"""The keys and values of a latent attention in standard operators."""

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.arranging import SizeWriter
from fuser.graph.editing import Patch
from fuser.layers.attention.signature import (
    AttentionLayer,
    In,
    Settings,
    head_size,
    heads_apart,
    heads_together,
)
from fuser.operators.lowbit import tiled
from matchers.layers.analysis import Analysis


def by_token(analysis: Analysis, patch: Patch, value: ir.Value) -> ir.Value:
    """[batch, tokens, size], from that or from the same with an axis for its one head."""
    dims = analysis.dims(value) or ()
    return value if len(dims) == 3 else patch.with_axes("Squeeze", value, [1 if dims[1] == 1 else 2])


def laid_out_as(analysis: Analysis, patch: Patch, by_heads: ir.Value, other: ir.Value) -> ir.Value:
    dims = analysis.dims(other) or ()
    return by_heads if len(dims) == 4 else heads_together(patch, by_heads, int(dims[-1]))


def expanded(
    patch: Patch, made: ir.Value, shared: ir.Value, heads: int, key_size: int, value_size: int
) -> tuple[ir.Value, ir.Value]:
    """The keys and the values by heads, from the product and the shared keys by tokens."""
    start, values = patch.split(
        heads_apart(patch, made, heads, key_size + value_size), [key_size, value_size], 3
    )
    rows = SizeWriter(patch, []).shape([patch.size(made, 0), heads, 1, 1])
    end = patch.op("Expand", patch.unsqueeze(shared, [1]), rows)
    return patch.op("Concat", start, end, axis=3), values


def sizes_of(layer: AttentionLayer) -> tuple[int, int]:
    """The features of a head's key and of its value that a node's expansion makes."""
    heads = layer.settings.heads
    rows = layer.setting("N")[0] if is_tiled(layer.node) else layer.size(In.EXPANSION, 0)
    key_size = head_size(layer, In.QUERY, heads) - head_size(layer, In.KEY, 1)
    return key_size, rows // heads - key_size


def is_tiled(node: ir.Node) -> bool:
    return "layout_version" in node.attributes


def made_by(layer: AttentionLayer, shared: ir.Value, latents: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Of a node with an expansion, from its float32 [batch, 1, keys, size]."""
    patch = layer.patch
    shared, latents = (patch.with_axes("Squeeze", x, [1]) for x in (shared, latents))
    if is_tiled(layer.node):
        own = {name: x for name, x in layer.node.attributes.items() if name not in Settings.__annotations__}
        made = patch.op(tiled.MATMUL.name, latents, layer.input(In.EXPANSION), domain=DOMAIN, **own)
    else:
        made = patch.op("MatMul", latents, patch.op("Transpose", layer.wide(In.EXPANSION), perm=[1, 0]))
    return expanded(patch, made, shared, layer.settings.heads, *sizes_of(layer))
