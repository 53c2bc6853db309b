"""The `norm` pass."""

import onnx_ir as ir

from fuser.layers.norm import operator as norm
from fuser.passes.layers.base import Draft, LayerPass
from matchers.layers.analysis import Analysis, op_of
from matchers.layers.norm.match import REDUCTIONS, is_anchor, match_norm


class FuseNorms(LayerPass):
    name = "norm"
    hints = REDUCTIONS

    def is_anchor(self, analysis: Analysis, node: ir.Node) -> bool:
        return is_anchor(analysis, node)

    def draft(self, analysis: Analysis, anchor: ir.Node) -> Draft:
        found = match_norm(analysis, anchor)
        patch = self.patch(analysis, found.region)
        parts = {"gain": found.gain, "bias": found.bias}
        rows = [None if row is None else patch.constant(role, row) for role, row in parts.items()]
        node = norm.emit(patch, [found.x, *rows], found.divisor)
        description = "layer norm" if found.divisor.centred else "RMS norm"
        result = node.outputs[0]
        # The statistic may be expanded by the sizes of another input, to which x then broadcasts.
        for each in found.region.nodes if not analysis.always_alike(found.x, found.region.outputs[0]) else ():
            if op_of(each) == "Expand":
                result = patch.op("Expand", result, each.inputs[1])
        return Draft(found.region, node, [result], [found.x], description)
