"""Norms as a kind of layer."""

from collections.abc import Iterator

import onnx_ir as ir

from fuser.contracts.passes import Job
from fuser.layers.kind import Draft, Drafting, LayerKind, LayerSample, ProbeCases, is_odd_size, present
from fuser.layers.norm import embedding, gated
from fuser.layers.norm import operator as norm
from fuser.operators.layer import Layer
from fuser.operators.operator import LayerOperator
from matchers.graph.constants import constant_tensor
from matchers.graph.ops import op_of, operand
from matchers.graph.refusals import Refusal
from matchers.layers.analysis import Analysis
from matchers.layers.norm.match import REDUCTIONS, is_anchor, match_norm
from matchers.layers.norm.moments import Divisor
from matchers.shapes.inference import Shapes
from matchers.shapes.sizes import Dim


def _samples(sample: LayerSample) -> Iterator[ir.Node]:
    size = 35 if sample.has("odd_size") else 64
    x, gain = sample.noise("x", "batch", "tokens", size), sample.row("gain", size)
    bias = sample.row("bias", size) if sample.has("bias") else None
    # Trained models have outliers whose squares pass float16, and rows so small that the epsilon counts.
    sample.feeds[0]["x"][0, 0, 0] = 2000
    sample.feeds[1]["x"] *= 0.01
    return (norm.emit(sample.patch, [x, gain, bias], Divisor(centred, 1e-4)) for centred in (False, True))


class NormKind(LayerKind):
    name = noun = "norm"
    stage = "rows"
    operator = norm.OPERATOR
    stock = (*norm.STOCK, embedding.OPERATOR, gated.OPERATOR)
    unread = frozenset({"QEmbedLayerNormalization", "QOrderedLayerNormalization"})
    needs = signs = REDUCTIONS
    probe = ProbeCases(_samples, ("bias", "odd_size"), usual=("bias",))

    def is_anchor(self, analysis: Analysis, node: ir.Node) -> bool:
        return is_anchor(analysis, node)

    def draft(self, drafting: Drafting, anchor: ir.Node) -> Draft:
        found = match_norm(drafting.analysis, anchor)
        region, patch = found.region, drafting.patch(found.region)
        parts = {"gain": found.gain, "bias": found.bias}
        rows = [None if row is None else patch.constant(name, row) for name, row in parts.items()]
        node = norm.emit(patch, [found.x, *rows], found.divisor)
        description = "layer norm" if found.divisor.centred else "RMS norm"
        result = node.outputs[0]
        # The statistic may be expanded by the sizes of another input, to which x then broadcasts.
        for each in region.nodes if not drafting.analysis.always_alike(found.x, region.outputs[0]) else ():
            if op_of(each) == "Expand":
                result = patch.op("Expand", result, each.inputs[1])
        is_faster = bool(self.offered(drafting, region, node))
        return Draft(region, patch, node, [result], [found.x], description, is_faster)

    def traits(self, node: ir.Node, shapes: Shapes, tokens: Dim = None) -> frozenset[str]:
        dims = shapes.fact(node.inputs[0]).dims
        return present(bias=operand(node, 2), odd_size=dims and is_odd_size(dims[-1]))

    def reason_to_keep(self, job: Job, layer: Layer, operator: LayerOperator) -> Refusal | None:
        has_table = embedding.OPERATOR.describes(layer.node)
        if has_table and (job.quantizes or constant_tensor(layer.input(2)) is None):
            return None  # Only a Gather can read a low-bit table.
        return super().reason_to_keep(job, layer, operator)
