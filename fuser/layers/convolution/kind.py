"""Short convolutions as a kind of layer."""

from collections.abc import Iterator

import onnx_ir as ir

from fuser.contracts.backend import LayerBackend
from fuser.contracts.passes import Job
from fuser.graph.arranging import SizeWriter, arrange
from fuser.layers.activation import operator as activation
from fuser.layers.activation.kind import curve_of
from fuser.layers.convolution import operator as convolution
from fuser.layers.convolution.operator import BIAS, MASK, PAST, STANDARD, WEIGHT, X
from fuser.layers.kind import Draft, Drafting, LayerKind, LayerSample, ProbeCases, is_odd_size, present
from fuser.operators.checks import type_name
from fuser.operators.layer import Layer
from fuser.operators.operator import LayerOperator
from fuser.targets import LayerForm, Profile
from matchers.graph.ops import operand, operands
from matchers.graph.refusals import Refusal
from matchers.layers.activation.curves import Curve
from matchers.layers.analysis import Analysis
from matchers.layers.convolution.axes import ROWS, Placed, Walker
from matchers.layers.convolution.match import Convolution, Filter, Matcher, is_anchor
from matchers.layers.named_axes import new_axis
from matchers.shapes.inference import Shapes
from matchers.shapes.sizes import Dim

_USUAL = ("bias", "state", "silu")
_FEWEST_CHANNELS = 16


def _samples(sample: LayerSample) -> Iterator[ir.Node]:
    channels = 35 if sample.has("odd_size") else 64
    x, weight = sample.noise("x", "batch", "tokens", channels), sample.noise("weight", channels, 1, 4)
    bias = sample.noise("bias", channels) if sample.has("bias") else None
    past = sample.noise("state", "batch", channels, 3) if sample.has("state") else None
    own = Filter(curve=Curve("silu") if sample.has("silu") else None)
    yield convolution.emit(sample.patch, [x, weight, bias, past], own, present=True)


class ConvolutionKind(LayerKind):
    name = noun = "convolution"
    stage = "stateful"
    operator = convolution.OPERATOR
    stock = convolution.STOCK
    needs = frozenset({"Conv", "ReduceSum", operator.name})
    signs = frozenset({"Conv"})
    probe = ProbeCases(_samples, (*_USUAL, "odd_size"), _USUAL, standard=(STANDARD,))

    def is_anchor(self, analysis: Analysis, node: ir.Node) -> bool:
        return self.operator.describes(node) or is_anchor(analysis, node)

    def draft(self, drafting: Drafting, anchor: ir.Node) -> Draft | None:
        analysis, has_kernel = drafting.analysis, drafting.job.backend.layers.has_kernel(self.operator)
        walker = Walker(analysis, anchor.graph, drafting.claimed)
        matcher = Matcher(walker, curve_of, reads_parts=has_kernel)
        if not self.operator.describes(anchor):
            found = matcher.match(anchor)
        else:
            found = None if operand(anchor, MASK) else matcher.grown(_as_match(anchor))
        if found is None or ((region := found.region(analysis)).nodes == [anchor] and anchor.domain):
            return None
        if not (anchor.domain or found.past) and walker.length(found.y, "c") < _FEWEST_CHANNELS:
            raise Refusal("target", anchor, "it has too few channels to fill a vector")
        patch = drafting.patch(region)

        def laid(tensor: Placed, value: ir.Value, have: str, want: str) -> ir.Value:
            atoms = {letter: new_axis(size) for letter, size in walker.long_axes(tensor).items()}
            before, after = ([atoms.get(letter, ()) for letter in axes] for axes in (have, want))
            return arrange(SizeWriter(patch, []), value, before, after)

        x, y, weight, bias = found.x, found.y, walker.back(found.weight), found.bias
        inputs = [
            laid(x, x.value, x.axes, ROWS),
            laid(weight, weight.value, weight.axes, "c1t"),
            bias
            if bias is None or len(analysis.known_dims(bias, anchor)) == 1
            else patch.reshape(bias, [-1]),
            found.past,
        ]
        node = convolution.emit(patch, inputs, found.filter, present=found.present is not None)
        result, is_faster = node.outputs[0], bool(self.offered(drafting, region, node))
        if not is_faster:
            # An image is what would be written, unless the node is ours already.
            dtype, traits = analysis.dtype(y.value), self.traits(node, analysis.ordinary)
            assert dtype is not None
            is_listed = drafting.job.profile.allows(LayerForm(STANDARD, type_name(dtype), traits))
            is_faster = bool(anchor.domain) or (is_listed and len(found.weight.axes) < 4)
            if found.filter.curve is not None and found.filter.after is None:
                for name in ("function", "alpha"):
                    node.attributes.pop(name, None)
                result = activation.emit(patch, found.filter.curve, result).outputs[0]
        results = [laid(y, result, ROWS, y.axes), *node.outputs[1:]]
        sources = [x.value, *filter(None, [found.past])]
        return Draft(region, patch, node, results, sources, _described(found, walker), is_faster)

    def operators_for(
        self, backend: LayerBackend, node: ir.Node, dtype: ir.DataType, opset: int, traits: frozenset[str]
    ) -> list[LayerOperator]:
        found = super().operators_for(backend, node, dtype, opset, traits)
        return [each for each in found if not _is_beaten(backend.profile, each, dtype)]

    def reason_to_keep(self, job: Job, layer: Layer, operator: LayerOperator) -> Refusal | None:
        if _is_beaten(job.profile, operator, layer.dtype):
            return None
        return super().reason_to_keep(job, layer, operator)

    def traits(self, node: ir.Node, shapes: Shapes, tokens: Dim = None) -> frozenset[str]:
        own, dims = convolution.read(node), shapes.fact(node.inputs[WEIGHT]).dims
        return present(
            bias=operand(node, BIAS),
            state=operand(node, PAST),
            silu=own.curve,
            odd_size=dims and is_odd_size(dims[0]),
        )


def _is_beaten(profile: Profile, operator: LayerOperator, dtype: ir.DataType) -> bool:
    """Whether standard operators are faster."""
    standard, own = profile.operator(STANDARD, type_name(dtype)), profile.operators.get(operator.name)
    return standard is not None and own is not None and standard.cost < own.cost


def _as_match(node: ir.Node) -> Convolution:
    inputs = operands(node)
    x, y = Placed(inputs[X], ROWS, (node,)), Placed(node.outputs[0], ROWS)
    state = operand(node, PAST), next(iter(node.outputs[1:]), None)
    weight, own = Placed(inputs[WEIGHT], "c1t"), convolution.read(node)
    return Convolution(x, y, weight, operand(node, BIAS), own, *state, end=own.ahead)


def _described(found: Convolution, walker: Walker) -> str:
    own = found.filter
    gated = own.before is not None or own.after is not None
    words = ["gated"] * gated + ["centred" if own.ahead else "causal", "convolution"]
    return " ".join([*words, f"of {walker.length(found.weight)} taps", *["with a state"] * bool(found.past)])
