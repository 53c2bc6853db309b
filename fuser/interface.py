"""A model's interface, with what the inputs of the fused operators are for."""

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.operators.operator import MICROSOFT
from fuser.registry import infer_shapes
from matchers.interface.description import Interface, describe_interface
from matchers.interface.ports import CacheLayout, Ports, SizeOf, rows_of


def _layout(node: ir.Node, size: SizeOf) -> CacheLayout:
    number = node.attributes.get_int
    heads, cached = number("num_heads", 0), number("kv_num_heads", 0)
    if node.inputs[1] is None:  # the first input holds the keys and the values too
        heads += 2 * cached
    window = number("sliding_window_cache", 0) and number("local_window_size", 0)
    head_size = (size(node.inputs[0], -1) or 0) // max(heads, 1)
    return CacheLayout(is_told_length=True, window=window, heads=cached, head_size=head_size)


_PORTS = {
    ("", "Attention"): Ports((3,), {4: 1, 5: 2}, lengths=6),
    ("", "RotaryEmbedding"): Ports(positions=3),
    (MICROSOFT, "Attention"): Ports((3, 5), {4: 1}),
    (MICROSOFT, "QAttention"): Ports((5,), {8: 1}),
    (MICROSOFT, "MultiHeadAttention"): Ports((4, 5), {6: 1, 7: 2}),
    (MICROSOFT, "GroupQueryAttention"): Ports(
        (5, 10), {3: 1, 4: 2}, _layout, last_key=5, total=6, positions=9
    ),
    (MICROSOFT, "RotaryEmbedding"): Ports(positions=1),
    (MICROSOFT, "MRotaryEmbedding"): Ports(positions=1),
    (MICROSOFT, "EmbedLayerNormalization"): Ports(
        (7,), indices={0: rows_of(2), 1: rows_of(4), 8: rows_of(3)}, positions=8
    ),
    (MICROSOFT, "CausalConvWithState"): Ports(tails={3: 1}),
    (MICROSOFT, "LinearAttention"): Ports(recurrences={3: 1}),
    (MICROSOFT, "GatedDeltaNet"): Ports(recurrences={6: 1}),
    (MICROSOFT, "MatMulNBits"): Ports(scales=2),
    (MICROSOFT, "GatherBlockQuantized"): Ports(indices={1: rows_of(0, "gather_axis")}, scales=2),
    (DOMAIN, "TiledGather"): Ports(
        indices={1: lambda node, _: next(iter(node.attributes.get_ints("N", ())), None)}
    ),
    (DOMAIN, "TiledStackMatMul"): Ports(indices={2: lambda node, _: node.attributes.get_int("matrices")}),
    (DOMAIN, "TiledAttention"): Ports(
        (3, 4, 10),
        {5: 1, 6: 2},
        lambda node, _: CacheLayout(1 if node.attributes.get_int("tokens_first") else 2),
        start=10,
        total=11,
    ),
}


def interface_of(model: ir.Model) -> Interface:
    return describe_interface(model, infer_shapes(model), _PORTS)
