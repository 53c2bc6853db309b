"""What sets one of our layer nodes apart from the plainest of its kind, in the words of a profile's rules."""

from collections.abc import Mapping

import onnx_ir as ir

from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings
from fuser.layers.norm import operator as norm
from fuser.layers.rotary import operator as rotary
from fuser.operators.layer import given
from matchers.shapes.facts import Dims
from matchers.shapes.inference import Shapes
from matchers.shapes.sizes import Dim

# GPU kernels read four numbers at once, and have other code for sizes that do not divide.
_VECTOR = 4
FEW_QUERIES = 16
"""Up to so many queries for each key head, a runtime may use its kernel for single tokens."""


def traits_of(node: ir.Node, shapes: Shapes, tokens: Dim = None) -> frozenset[str]:
    """`tokens` counts the queries of an attention that is too new for `shapes`. Its other sizes then pass."""
    dims = [shapes.fact(given(node, index)).dims or () for index in In]
    found: Mapping[str, object] = {}
    if attention.OPERATOR.describes(node):
        found = _of_attention(node, dims, dims[In.QUERY][-2] if dims[In.QUERY] else tokens)
    elif rotary.OPERATOR.describes(node):
        found = _of_turn(rotary.read(node), dims[0][-1] if dims[0] else None)
    elif norm.OPERATOR.describes(node):
        found = {"bias": given(node, 2), "odd_size": dims[0] and _is_odd(dims[0][-1])}
    return frozenset(trait for trait, present in found.items() if present)


def _of_attention(node: ir.Node, dims: list[Dims], tokens: Dim) -> dict[str, object]:
    settings = Settings.of(node)
    sizes = [
        own[-1] // (settings.kv_heads if len(own) == 3 else 1)
        for own in (dims[In.KEY], dims[In.VALUE])
        if own and isinstance(own[-1], int)
    ]
    turning = _of_turn(settings.turn, sizes[0] if sizes else None) if settings.rotary_width else {}
    return turning | {
        "many_queries": not isinstance(tokens, int) or tokens * settings.group > FEW_QUERIES,
        "grouped": settings.group > 1,
        "cache": given(node, In.PAST_KEY),
        "shared_cache": given(node, In.PAST_LENGTHS),
        "bias": given(node, In.BIAS),
        "head_bias": any(len(own) == 4 and own[1] != 1 for own in (dims[In.BIAS], dims[In.KEEP])),
        "keep": given(node, In.KEEP),
        "guard": settings.guard,
        "softcap": settings.softcap,
        "sinks": given(node, In.SINKS),
        "causal": settings.causal,
        "window": settings.window,
        "by_heads": len(dims[In.KEY]) == len(dims[In.VALUE]) == 4,
        "two_sizes": len(set(sizes)) > 1,
        "rotary": settings.rotary_width,
        "odd_size": any(map(_is_odd, sizes)),
    }


def _of_turn(turn: rotary.Turn, features: Dim) -> dict[str, object]:
    return {
        "interleaved": turn.interleaved,
        "partial": features is not None and features != turn.width,
        "odd_size": features is not None and _is_odd(features),
    }


def _is_odd(size: Dim) -> bool:
    return not isinstance(size, int) or size % _VECTOR != 0
