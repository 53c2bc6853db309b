"""The `separate` pass: takes apart the nodes that `combine` made, so that every pass sees their parts."""

import onnx_ir as ir

from fuser.layers.expanding import separate_composites
from fuser.passes.base import Pass


class SeparateNodes(Pass):
    name = "separate"

    def run(self, model: ir.Model) -> bool:
        self.job.findings.parts.update(parts := separate_composites(model))
        return bool(parts)
