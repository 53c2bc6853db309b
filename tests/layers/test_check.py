"""The check that comes before each replacement rejects wrong ones, and says why it cannot run a region."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import fuser
from fuser.layers.activation import operator as activation
from fuser.layers.attention import operator as attention
from fuser.layers.attention.signature import In
from fuser.layers.norm import operator as norm
from fuser.layers.rotary import operator as rotary
from fuser.passes.layers.excerpts import agree
from fuser.passes.layers.region_check import RegionCheck
from fuser.registry import kind_of
from matchers.layers.activation.curves import Curve
from tests.layers import activations, attentions, norms, test_sizes
from tests.layers.building import Expressions
from tests.layers.comparing import fused
from tests.layers.composing import model_of, spelled
from tests.models.exports import TARGETS, export
from tests.weights.checking import nodes


def with_settings(**changed):
    return lambda patch, inputs, settings: (patch, inputs, replace(settings, **changed))


def with_input(index, change):
    return lambda patch, inputs, settings: (patch, inputs | {index: change(patch, inputs)}, settings)


def with_divisor(**changed):
    return lambda patch, inputs, divisor: (patch, inputs, replace(divisor, **changed))


def with_curve(*curve):
    return lambda patch, _, *inputs: (patch, Curve(*curve), *inputs)


ATTENTION, ROTARY = (attention, attentions.attention), (rotary, attentions.attention)
NORM, ACTIVATION = (norm, norms.norm), (activation, activations.feed_forward)
# The operator and the model's part, its spelling, and what becomes of the node's arguments.
MISTAKES = {
    "scale": (*ATTENTION, {}, with_settings(scale=0.35)),
    "no cap": (*ATTENTION, {"cap": 2.0}, with_settings(softcap=0.0)),
    "causal": (*ATTENTION, {"mask": "bert"}, with_settings(causal=1)),
    "no guard": (*ATTENTION, {"mask": "infinite", "afterwards": "guard"}, with_settings(guard=0)),
    "infinite fill": (*ATTENTION, {"mask": "selected"}, with_settings(fill=-np.inf)),
    "no mask": (*ATTENTION, {}, with_input(In.BIAS, lambda patch, inputs: None)),
    "no sinks": (*ATTENTION, {"sinks": "last"}, with_input(In.SINKS, lambda patch, inputs: None)),
    "one past": (*ATTENTION, {}, with_input(In.PAST_VALUE, lambda patch, inputs: inputs[In.PAST_KEY])),
    "fails": (*ATTENTION, {}, with_input(In.VALUE, lambda patch, x: patch.slice(x[In.VALUE], 1, 0, 1))),
    "pairs": (*ROTARY, {}, lambda *given: (*given[:4], given[4]._replace(interleaved=True))),
    "tables": (*ROTARY, {}, lambda patch, x, cos, sin, turn: (patch, x, sin, cos, turn)),
    "centred": (*NORM, {}, with_divisor(centred=True)),
    "epsilon": (*NORM, {}, with_divisor(epsilon=0.0)),
    "no gain": (*NORM, {}, lambda patch, inputs, divisor: (patch, inputs[:1], divisor)),
    "curve": (*ACTIVATION, {}, with_curve("gelu")),
    "slope": (*ACTIVATION, {}, with_curve("silu", 1.01)),
    "gate": (*ACTIVATION, {}, lambda patch, curve, x, up, halves: (patch, curve, up, x, halves)),
}


def reasons_with(monkeypatch, operator, mistake, model):
    """Why the layers of that operator are left, when each is written with the mistake."""
    emit, kind = operator.emit, kind_of(operator.OPERATOR).name
    monkeypatch.setattr(operator, "emit", lambda *given, **named: emit(*mistake(*given), **named))
    result = fuser.fuse(model, target="fuser")
    assert operator.OPERATOR.name not in {node.op_type for node in nodes(result.model)}
    layers = [layer for layer in result.report.layers if layer.kind == kind]
    assert {layer.status for layer in layers} == {"left"}
    return [layer.reason for layer in layers]


@pytest.mark.parametrize(("operator", "part", "choices", "mistake"), MISTAKES.values(), ids=MISTAKES)
def test_a_wrong_replacement_is_rejected(monkeypatch, operator, part, choices, mistake):
    reasons = reasons_with(monkeypatch, operator, mistake, model_of(part, spelled(**choices)))
    assert {reason.code for reason in reasons} == {"check-failed"}


@pytest.mark.slow
def test_a_draft_is_outside_the_model_while_it_is_checked(monkeypatch):
    require, seen = RegionCheck.require, []

    def watched(check, draft, anchor):
        stored = {x for node in draft.patch.nodes for x in node.inputs if x and x.const_value is not None}
        seen.append(stored - set(draft.region.inputs))
        assert {node.graph for node in draft.patch.nodes} == {None}
        assert seen[-1].isdisjoint(anchor.graph.initializers.values())
        require(check, draft, anchor)

    monkeypatch.setattr(RegionCheck, "require", watched)
    report = fuser.fuse(export("optimum_llama"), target="fuser").report
    assert any(seen) and {layer.status for layer in report.layers} == {"fused"}


def as_many_as_the_queries(patch, inputs):
    batch = patch.size(inputs[In.QUERY], 0)
    return patch.op("Reshape", inputs[In.KEY], patch.op("Concat", batch, patch.ints([0, 16]), axis=0))


@pytest.mark.parametrize(
    ("change", "shape"),
    [
        (lambda patch, inputs: patch.reshape(inputs[In.KEY], [0, 0, -1]), "[0, "),
        (as_many_as_the_queries, "[1, "),
    ],
    ids=["empty", "one"],
)
def test_a_replacement_that_fails_only_at_unusual_sizes_is_rejected(monkeypatch, change, shape):
    def layer(g):
        x, y = test_sizes.hidden(g), test_sizes.hidden(g, "y")
        s = test_sizes.scores(test_sizes.heads(x), test_sizes.heads(y))
        return test_sizes.together(s.Softmax() @ test_sizes.heads(y))

    def mistake(patch, inputs, settings):
        return patch, inputs | {In.KEY: change(patch, inputs)}, settings

    (reason,) = reasons_with(monkeypatch, attention, mistake, test_sizes.model_of(layer))
    assert reason.code == "unknown-shape" and shape in reason.message


@pytest.mark.slow
def test_a_selection_that_is_added_is_rejected(monkeypatch):
    def mistake(patch, inputs, settings):
        bias = patch.op("Where", inputs[In.KEEP], patch.scalar(0), patch.scalar(settings.fill))
        return patch, inputs | {In.BIAS: bias, In.KEEP: None}, settings

    model = model_of(attentions.attention, spelled(mask="selected"))
    (reason,) = reasons_with(monkeypatch, attention, mistake, model)
    assert "Inf or NaN" in reason.message


def test_a_region_that_cannot_be_run_is_not_called_misread():
    g = Expressions()
    x = g.input("x", "batch", norms.WIDTH)
    # onnxruntime has no Erf in float64.
    g.output(x * 0.5 * (1.0 + (x.to("float64") * 0.5**0.5).Erf().to("float32")))
    (layer,) = fuser.fuse(g.model(), target="fuser").report.layers
    assert layer.reason.code == "cannot-run" and "Erf" in layer.reason.message


def test_a_replacement_may_be_finite_for_nan_but_not_the_reverse():
    finite, nan = np.array([1, 2], np.float32), np.array([1, np.nan], np.float32)
    assert agree(nan, finite) and agree(nan, nan)
    assert not agree(finite, nan) and not agree(finite, finite[None]) and not agree(finite, finite + 0.001)


def test_sizes_that_meet_only_as_quotients_are_found():
    g = Expressions()
    x = g.input("pixels", "rows", "columns").reshape(-1, 3, 8)
    angles = g.input("angles", "patches", "pairs").reshape(-1, 1, 8)
    g.output(x * angles.Cos() + (-x.cut(2, 4)).join(2, x.cut(2, 0, 4)) * angles.Sin())
    assert [layer.status for layer in fuser.fuse(g.model(), target="fuser").report.layers] == ["fused"]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["optimum_llama", "optimum_gpt2", "transformers_phi"])
def test_no_layer_of_a_decoder_is_misread_with_the_options_for_decoding(name, target):
    report = fuser.fuse(export(name), target=target, shared_cache=True, last_logits=True).report
    assert report.layers and not [layer.reason for layer in report.layers if layer.status == "left"]


def test_the_graph_is_sorted_once_for_all_caches_that_are_read(monkeypatch):
    g, sorts, sort = Expressions(), [], ir.Graph.sort
    x = test_sizes.hidden(g)
    for layer in range(4):
        k, v = (test_sizes.cached(g, f"{name}{layer}", test_sizes.heads(x)) for name in "kv")
        g.output(k.Neg())
        x = test_sizes.together(test_sizes.scores(test_sizes.heads(x), k).Softmax() @ v)
    g.output(x)
    monkeypatch.setattr(ir.Graph, "sort", lambda graph: sorts.append(graph) or sort(graph))
    assert len(fused(fuser.fuse(g.model(), target="fuser").report.layers, "attention")) == 4
    assert 0 < len(sorts) < 4
