"""The inputs whose lengths tell how much of a shared cache is in use."""

from collections.abc import Sequence
from typing import NoReturn

import onnx_ir as ir

from fuser.errors import FuserError
from fuser.layers.attention.signature import In, Settings
from matchers.layers.analysis import Analysis
from matchers.shapes import sizes
from matchers.shapes.sizes import Dim

MASK = "attention_mask"


def refuse(reason: str) -> NoReturn:
    raise FuserError(f"--shared-cache cannot be applied: {reason}")


def mask_axis(analysis: Analysis, nodes: Sequence[ir.Node]) -> tuple[ir.Value, int]:
    """An input that is as long as the past and the new tokens together."""
    mask = next((value for value in analysis.dag.model.graph.inputs if value.name == MASK), None)
    if mask is None or len(dims := analysis.dims(mask) or ()) not in (2, 4):
        refuse(f"the model has no input {MASK!r}, whose length would tell how much of the cache is in use")
    present = analysis.dims(nodes[0].outputs[1])
    if present and not _may_equal(analysis, mask, dims[-1], present[2 - Settings.of(nodes[0]).tokens_first]):
        refuse(f"its input {MASK!r} does not have one entry for each past and each new token")
    return mask, len(dims) - 1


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


def token_axis(analysis: Analysis, nodes: Sequence[ir.Node]) -> tuple[ir.Value, int]:
    """An input that is as long as the new keys of every attention."""
    counts = {(analysis.dims(node.inputs[In.KEY] or node.outputs[0]) or ())[-2:-1] for node in nodes}
    for value in analysis.dag.model.graph.inputs:
        dims = analysis.dims(value) or ()
        if counts == {dims[1:2]} and value.name != MASK and len(dims) in (2, 3):
            return value, 1
    refuse("no input of the model is as long as the new tokens")
