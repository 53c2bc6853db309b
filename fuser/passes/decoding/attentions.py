"""A decoder's attention nodes: their masks and their lengths."""

import onnx_ir as ir

from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings
from matchers.graph.ops import operand
from matchers.layers.analysis import Analysis
from matchers.masks.proofs import Mask

_STOCK_PASTS, _STOCK_LENGTHS, _STOCK_BIAS = (3, 4), 5, 10


def mask_inputs(node: ir.Node) -> list[int]:
    """Of TiledAttention or of GroupQueryAttention, as all here."""
    indices = (
        (In.BIAS, In.KEEP, In.MARKS, In.BOUNDS) if attention.OPERATOR.describes(node) else (_STOCK_BIAS,)
    )
    return [index for index in indices if operand(node, index) is not None]


def lengths_of(node: ir.Node) -> ir.Value | None:
    """The input that says how much of a shared cache is in use."""
    return operand(node, In.PAST_LENGTHS if attention.OPERATOR.describes(node) else _STOCK_LENGTHS)


def mask_of(analysis: Analysis, node: ir.Node) -> Mask:
    is_ours = attention.OPERATOR.describes(node)
    settings = Settings.of(node) if is_ours else Settings(1, 1, 1)
    caches = (operand(node, index) for index in ((In.PAST_KEY, In.PAST_VALUE) if is_ours else _STOCK_PASTS))
    result, *pasts = (analysis.dims(x) or (None,) * 4 for x in (node.outputs[0], *filter(None, caches)))
    return Mask(
        operand(node, In.BIAS if is_ours else _STOCK_BIAS),
        operand(node, In.KEEP) if is_ours else None,
        settings.fill,
        bool(settings.keep_first),
        (result[0], result[1]),
        [(dims[0], dims[2 - settings.tokens_first]) for dims in pasts],
        operand(node, In.MARKS),
        operand(node, In.BOUNDS),
    )
