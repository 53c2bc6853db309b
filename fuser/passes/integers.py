"""Opens integer products: those that we wrote, and for our kernels those of other quantizers."""

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Job, Pass
from fuser.operators.integers import dequantize_activations
from fuser.operators.row_products import open_row_products
from fuser.registry import dag_of
from fuser.report.phrases import counted


def opens_integers(job: Job) -> bool:
    """That changes results by more than float rounding, which only an explicit `--accuracy` allows."""
    return job.accuracy is not None and job.backend.layers.opens_integers


class OpenIntegers(Pass):
    def run(self, model: ir.Model) -> PassResult:
        had_ours = open_row_products(model, self.job.spool)
        if not opens_integers(self.job) or (found := dequantize_activations(model, dag_of)) is None:
            return PassResult(had_ours)
        note = (
            f"--accuracy {self.job.accuracy} replaces the model's own rounding of activations, "
            f"around {counted(found.products, 'integer product')}"
        )
        if found.clips:
            note += f"; a Clip keeps {counted(found.clips, 'range')} that may stand for a Relu or a Clip"
        return PassResult(True, [note])
