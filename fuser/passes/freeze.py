"""`--freeze-initializers`: an initializer that is also a graph input becomes a constant."""

import onnx_ir as ir

from fuser.graph.editing import unlist_initializers
from fuser.passes.base import Pass


class FreezeInitializers(Pass):
    name = "freeze"

    def run(self, model: ir.Model) -> bool:
        frozen = unlist_initializers(model) if self.job.freeze else 0
        if frozen:
            self.job.findings.notes.append(f"initializers that are graph inputs no longer: {frozen}")
        return bool(frozen)
