"""The `activation` pass."""

import onnx_ir as ir

from fuser.layers.activation import operator as activation
from fuser.passes.layers.base import Draft, LayerPass
from fuser.registry import is_packed
from matchers.layers.activation.curves import Curve
from matchers.layers.activation.match import CURVED, is_anchor, match_activation
from matchers.layers.analysis import Analysis

_NAMES = {
    "silu": "SiLU",
    "gelu": "GELU",
    "gelu_tanh": "GELU by tanh",
    "relu": "ReLU",
    "relu2": "squared ReLU",
}


class FuseActivations(LayerPass):
    name = "activation"
    hints = CURVED | {activation.OPERATOR.name}

    def is_anchor(self, analysis: Analysis, node: ir.Node) -> bool:
        return is_anchor(analysis, node, _named)

    def draft(self, analysis: Analysis, anchor: ir.Node) -> Draft | None:
        found = match_activation(analysis, anchor, _named)
        if found is None or (len(found.region.nodes) == 1 and _named(anchor) is not None):
            return None
        node = activation.emit(
            self.patch(analysis, found.region), found.curve, found.x, found.up, found.halves
        )
        description = "gated " * bool(found.up or found.halves) + _NAMES[found.curve.name]
        return Draft(found.region, node, node.outputs, [found.x], description)

    def require_gain(self, analysis: Analysis, anchor: ir.Node, draft: Draft) -> None:
        """A lone Relu is as fast as ours, unless ours can go into the product before it."""
        source = draft.sources[0].producer()
        if len(draft.region.nodes) == 1 and not (
            source is not None and is_packed(source) and self.job.profile.tiled
        ):
            raise self.no_faster_form(anchor)
        super().require_gain(analysis, anchor, draft)


def _named(node: ir.Node) -> Curve | None:
    plain = activation.OPERATOR.describes(node) and len(node.inputs) == 1 and "halves" not in node.attributes
    return activation.read(node) if plain else None
