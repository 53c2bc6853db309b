"""The `norm` pass."""

import onnx_ir as ir

from fuser.operators.layers.own import norm
from fuser.passes.layers.base import Draft, LayerPass
from matchers.layers.norm import REDUCTIONS, is_anchor, match_norm
from matchers.layers.scene import Scene, op_of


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
        result = node.outputs[0]
        # The statistic may be expanded by the sizes of another input, to which x then broadcasts.
        for each in found.region.nodes if not scene.always_alike(found.x, found.region.outputs[0]) else ():
            if op_of(each) == "Expand":
                result = patch.op("Expand", result, each.inputs[1])
        return Draft(found.region, node, [result], [found.x], description)
