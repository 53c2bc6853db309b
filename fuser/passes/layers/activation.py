"""The `activation` pass."""

import onnx_ir as ir

from fuser.operators import is_packed
from fuser.operators.layers.own import activation
from fuser.passes.layers.base import Draft, LayerPass
from matchers.layers.activation import CURVED, is_anchor, match_activation
from matchers.layers.curves import Curve
from matchers.layers.scene import Scene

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

    def is_anchor(self, scene: Scene, node: ir.Node) -> bool:
        return is_anchor(scene, node, _named)

    def draft(self, scene: Scene, anchor: ir.Node) -> Draft | None:
        found = match_activation(scene, anchor, _named)
        if found is None or (len(found.region.nodes) == 1 and _named(anchor) is not None):
            return None
        node = activation.emit(self.patch(scene, found.region), found.curve, found.x, found.up, found.halves)
        description = "gated " * bool(found.up or found.halves) + _NAMES[found.curve.name]
        return Draft(found.region, node, node.outputs, [found.x], description)

    def require_gain(self, scene: Scene, anchor: ir.Node, draft: Draft) -> None:
        """A lone Relu is as fast as ours, unless ours can go into the product before it."""
        source = draft.sources[0].producer()
        if len(draft.region.nodes) == 1 and not (
            source is not None and is_packed(source) and self.job.profile.tiled
        ):
            raise self.no_faster_form(anchor)
        super().require_gain(scene, anchor, draft)


def _named(node: ir.Node) -> Curve | None:
    plain = activation.OPERATOR.describes(node) and len(node.inputs) == 1 and "halves" not in node.attributes
    return activation.read(node) if plain else None
