"""Leaves out what `--fast` stands for, where the model's inputs and outputs rule it out."""

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.passes.padding.reach import Leak
from fuser.passes.padding.skipping import padding_mask
from fuser.registry import interface_of


class ScreenOptions(Pass):
    """It runs before the passes that prepare the layers for these options."""

    def run(self, model: ir.Model) -> PassResult:
        if not (implied := self.job.implied & {"shared_cache", "skip_padding"}):
            return PassResult()
        interface, reasons = interface_of(model), {}
        if not interface.is_decoder:
            reasons["shared_cache"] = "the model takes no cache"
        elif reason := self.job.backend.caches.why_not(interface):
            reasons["shared_cache"] = reason
        try:
            padding_mask(model, interface)
        except Leak as leak:
            reasons["skip_padding"] = str(leak)
        return PassResult(left_out={name: why for name, why in reasons.items() if name in implied})
