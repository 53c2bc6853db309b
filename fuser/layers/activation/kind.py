"""Activations as a kind of layer."""

from collections.abc import Iterator

import onnx_ir as ir

from fuser.layers import product
from fuser.layers.activation import operator as activation
from fuser.layers.kind import Draft, Drafting, LayerKind, LayerSample, ProbeCases
from fuser.operators.operator import WeightOperator
from matchers.graph.refusals import Refusal
from matchers.layers.activation.curves import NAMES, Curve
from matchers.layers.activation.match import CURVED, is_curved, match_activation
from matchers.layers.analysis import Analysis

_NAMES = {
    "silu": "SiLU",
    "gelu": "GELU",
    "gelu_tanh": "GELU by tanh",
    "relu": "ReLU",
    "relu2": "squared ReLU",
}


def _samples(sample: LayerSample) -> Iterator[ir.Node]:
    x = sample.noise("x", "batch", "tokens", 37, scale=4)
    # Far out, a curve that is computed from exponentials may overflow.
    sample.feeds[0]["x"][0, 0, :2] = -60, -1000
    sample.feeds[-1]["x"][0, 0, :3] = 60, 120, 1000
    return (activation.emit(sample.patch, Curve(name), x) for name in NAMES)


class ActivationKind(LayerKind):
    name = noun = "activation"
    stage = "rows"
    operator = activation.OPERATOR
    stock = activation.STOCK
    unread = frozenset({"BiasSplitGelu", "GemmFastGelu", "QOrderedGelu", "SwiGLU"})
    needs = CURVED | {operator.name}
    signs = frozenset({"Sigmoid", "Erf", "Tanh", "Exp"})
    probe = ProbeCases(_samples)

    def is_anchor(self, analysis: Analysis, node: ir.Node) -> bool:
        return is_curved(curve_of, node) and analysis.is_activation(node.outputs[0])

    def draft(self, drafting: Drafting, anchor: ir.Node) -> Draft | None:
        found = match_activation(drafting.analysis, anchor, curve_of)
        if found is None or (len(found.region.nodes) == 1 and curve_of(anchor) is not None):
            return None
        region, patch = found.region, drafting.patch(found.region)
        node = activation.emit(patch, found.curve, found.x, found.up, found.halves)
        description = "gated " * bool(found.up or found.halves) + _NAMES[found.curve.name]
        # A lone Relu is as fast as ours, unless ours can go into the product before it.
        source = found.x.producer()
        is_low_bit = source is not None and isinstance(drafting.operator_of(source), WeightOperator)
        has_kernel = drafting.job.backend.layers.has_kernel(product.OPERATOR)
        if len(region.nodes) == 1 and not (is_low_bit and has_kernel):
            refusal = Refusal("one-node", anchor, "it is one node already, and as fast as a fused one")
            return Draft(region, patch, node, node.outputs, [found.x], description, False, why_not=refusal)
        is_faster = bool(self.offered(drafting, region, node))
        return Draft(region, patch, node, node.outputs, [found.x], description, is_faster)


def curve_of(node: ir.Node) -> Curve | None:
    return activation.read(node) if activation.is_ungated(node) else None
