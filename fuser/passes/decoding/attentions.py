"""A decoder's attention nodes: their masks, and the inputs of the model that tell their lengths."""

from collections.abc import Sequence

import onnx_ir as ir

from fuser.contracts.backend import CannotShare
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In, Settings
from matchers.graph.ops import operand
from matchers.interface.description import Interface
from matchers.layers.analysis import Analysis
from matchers.masks.proofs import Mask
from matchers.shapes import sizes
from matchers.shapes.sizes import Dim

Axis = tuple[ir.Value, int]
_STOCK_PASTS, _STOCK_LENGTHS, _STOCK_BIAS = (3, 4), 5, 10


def mask_inputs(node: ir.Node) -> list[int]:
    """Of TiledAttention or of GroupQueryAttention, as all here."""
    indices = (In.BIAS, In.KEEP) if attention.OPERATOR.describes(node) else (_STOCK_BIAS,)
    return [index for index in indices if operand(node, index) is not None]


def lengths_of(node: ir.Node) -> ir.Value | None:
    """The input that says how much of a shared cache is in use."""
    return operand(node, In.PAST_LENGTHS if attention.OPERATOR.describes(node) else _STOCK_LENGTHS)


def mask_of(analysis: Analysis, node: ir.Node) -> Mask:
    is_ours = attention.OPERATOR.describes(node)
    settings = Settings.of(node) if is_ours else Settings(1, 1, 1)
    result, *pasts = (
        (value and analysis.dims(value)) or (None,) * 4
        for value in (
            node.outputs[0],
            *(operand(node, index) for index in ((In.PAST_KEY, In.PAST_VALUE) if is_ours else _STOCK_PASTS)),
        )
    )
    return Mask(
        operand(node, In.BIAS if is_ours else _STOCK_BIAS),
        operand(node, In.KEEP) if is_ours else None,
        settings.fill,
        bool(settings.keep_first),
        (result[0], result[1]),
        [(dims[0], dims[2 - settings.tokens_first]) for dims in pasts],
    )


def length_axes(analysis: Analysis, interface: Interface, nodes: Sequence[ir.Node]) -> list[Axis]:
    """The axes of the inputs that are as long as all keys, and as the new ones."""
    mask = interface.mask
    if mask is None or len(dims := analysis.dims(mask.value) or ()) not in (2, 4):
        raise CannotShare.because(
            "the model takes no mask, whose length would tell how much of the cache is in use"
        )
    present = analysis.dims(nodes[0].outputs[1])
    total = present[2 - Settings.of(nodes[0]).tokens_first] if present else None
    if not _may_equal(analysis, mask.value, dims[-1], total):
        raise CannotShare.because(
            f"its input {mask.name!r} does not have one entry for each past and each new token"
        )
    return [(mask.value, len(dims) - 1), token_axis(analysis, mask.value, nodes)]


def _may_equal(analysis: Analysis, mask: ir.Value, length: Dim, total: Dim) -> bool:
    """A graph may take a mask of any length. One that it ties to another size covers something else."""
    if length == total or total is None or not sizes.is_polynomial(length):
        return True
    own = sizes.symbols_of(length)
    others = (analysis.dims(value) or () for value in analysis.dag.model.graph.inputs if value is not mask)
    if own != {length} or any(own & sizes.symbols_of(size) for dims in others for size in dims):
        return False
    gaps = (sizes.subtract(each.left, each.right) for each in analysis.ordinary.equations)
    closed = (sizes.substituted(gap, {length: total}) for gap in gaps if own & sizes.symbols_of(gap))
    return not any(isinstance(gap, int) and gap for gap in closed)


def token_axis(analysis: Analysis, mask: ir.Value, nodes: Sequence[ir.Node]) -> Axis:
    """An input that is as long as the new keys of every attention."""
    counts = {(analysis.dims(node.inputs[In.KEY] or node.outputs[0]) or ())[-2:-1] for node in nodes}
    for value in analysis.dag.model.graph.inputs:
        dims = analysis.dims(value) or ()
        if counts == {dims[1:2]} and value is not mask and len(dims) in (2, 3):
            return value, 1
    raise CannotShare.because("no input of the model is as long as the new tokens")
