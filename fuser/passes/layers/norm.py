"""The `norm` pass."""

import onnx_ir as ir

from fuser.operators.layers.own import norm
from fuser.passes.layers.base import Draft, LayerPass
from matchers.layers.norm import REDUCTIONS, is_anchor, match_norm
from matchers.layers.scene import Scene


class FuseNorms(LayerPass):
    name = "norm"
    hints = REDUCTIONS

    def is_anchor(self, scene: Scene, node: ir.Node) -> bool:
        return is_anchor(scene, node)

    def draft(self, scene: Scene, anchor: ir.Node) -> Draft:
        found = match_norm(scene, anchor)
        patch = self.patch(scene, found.region)
        parts = {"gain": found.gain, "bias": found.bias}
        rows = [None if row is None else patch.constant(role, row) for role, row in parts.items()]
        node = norm.emit(patch, [found.x, *rows], found.divisor)
        description = "layer norm" if found.divisor.centred else "RMS norm"
        return Draft(found.region, node, node.outputs, [found.x], description)
