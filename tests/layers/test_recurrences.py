"""Recurrences are found in every spelling, with their gates and norms, and look-alikes keep their results."""

from collections import Counter
from random import Random

import numpy as np
import pytest

import fuser
from tests.layers.building import Expressions
from tests.layers.comparing import assert_all_fused, feeds_of, fused, fused_alike
from tests.layers.composing import variations
from tests.layers.recurrences import CHOICES, recurrence
from tests.running import native_library
from tests.weights.checking import nodes


def operators(model, **options):
    native_library()
    return Counter(node.op_type for node in nodes(fuser.fuse(model, target="fuser", **options).model))


def reasons(layers):
    return [layer.reason.code for layer in layers if layer.kind == "recurrence" and layer.reason]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "option"), variations(CHOICES))
def test_each_spelling_is_fused(kind, option):
    assert_all_fused(fused_alike(recurrence(**{kind: option})), recurrence=1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_mixture_of_spellings_is_fused(seed):
    random = Random(seed)
    choices = {kind: random.choice(options) for kind, options in CHOICES.items()}
    if (choices["rule"], choices["decay"]) == ("mamba", "channels"):
        choices["decay"] = "softplus"
    model = recurrence(**choices)
    assert_all_fused(fused_alike(model, thorough=seed == 0), recurrence=1)
    assert "Scan" not in operators(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choices", "description"),
    [
        ({"decay": "threshold", "beta": "doubled"}, "gated delta rule, 4 heads, gated norm"),
        (
            {"loop": "scan", "decay": "channels", "groups": "none", "ending": "gate"},
            "gated delta rule, 4 heads, gate",
        ),
        ({"rule": "mamba", "decay": "clipped", "ending": "grouped"}, "Mamba-2, 4 heads, gated norm"),
    ],
)
def test_only_the_products_are_left_around_it(choices, description):
    model = recurrence(**choices)
    assert operators(model).keys() == {"MatMul", "Recurrence"}
    assert [layer.description for layer in fuser.explain(model, target="fuser").layers] == [description]


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["delta", "mamba"])
def test_a_scan_whose_decay_is_a_sigmoid_is_one_node(rule):
    model = recurrence(loop="scan", decay="sigmoid", rule=rule)
    assert_all_fused(fused_alike(model), recurrence=1)
    assert operators(model).keys().isdisjoint({"Scan", "Sigmoid"})


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["delta", "mamba"])
def test_a_fused_node_grows_over_its_gates_and_norms(rule):
    model = recurrence(loop="node", rule=rule)
    assert operators(model).keys() == {"MatMul", "Recurrence"}
    fused_alike(model, thorough=rule == "delta")


@pytest.mark.slow
def test_a_state_that_gains_no_outer_product_is_left():
    model = recurrence(edit=lambda name, value: value.Tanh() if name == "added" else value)
    assert reasons(fused_alike(model)) == ["other-function"]


@pytest.mark.slow
def test_a_constant_decay_is_found_where_the_sizes_of_the_state_are_written_as_names():
    model = recurrence(rule="linear", decay="constant", unit="none", ending="none")
    for size in model.graph.input[1].type.tensor_type.shape.dim[1:]:
        size.dim_param = str(size.dim_value)
    model.graph.output[1].type.CopyFrom(recurrence().graph.input[1].type)
    assert operators(model)["Recurrence"] == 1


def test_a_recurrence_in_chunks_is_reported():
    g = Expressions()
    x = g.input("x", "batch", 8, 4)
    g.output((-x.Softplus()).CumSum(g.constant(1, "int64")).Exp() * x)
    assert reasons(fuser.explain(g.model()).layers) == ["chunked"]


@pytest.mark.slow
@pytest.mark.parametrize("single", ["x", "state"])
def test_a_batch_of_one_still_broadcasts(single):
    model = recurrence()
    feed = list(feeds_of(model))[2]
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "states"
    assert_all_fused(fused_alike(model, feeds=[feed | {single: feed[single][:1]}]), recurrence=1)


def reading(name):
    def edit(own, value):
        if own == name:
            value.g.output(value)
        return value

    return edit


@pytest.mark.slow
@pytest.mark.parametrize("name", ["step", "y"])
def test_a_value_around_it_may_be_read_elsewhere(name):
    assert_all_fused(fused_alike(recurrence(edit=reading(name))), recurrence=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decayed", "update"])
def test_it_is_left_if_a_value_inside_is_read_elsewhere(name):
    assert reasons(fused_alike(recurrence(edit=reading(name)))) == ["read-outside"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "name", "change"),
    [
        ("step", "step", lambda x: x.test("Greater", 30).where(0, x)),
        ("scan", "update", lambda x: x.Clip(-1, 1)),
        ("step", "decayed", lambda x: x.Clip(-50, 50)),
        ("scan", "y", lambda x: x + np.float32(1)),
    ],
)
def test_a_look_alike_keeps_its_odd_step(name, change, loop):
    model = recurrence(loop=loop, edit=lambda own, value: change(value) if own == name else value)
    fused_alike(model)
    assert operators(model).keys() & {"Where", "Clip", "Add"}


@pytest.mark.slow
def test_a_scan_that_runs_backwards_stays_around_its_fused_step():
    model = recurrence(loop="backwards")
    assert len(fused(fused_alike(model), "recurrence")) == 1
    assert operators(model)["Scan"] == 1


def test_it_can_be_skipped():
    assert "Recurrence" not in operators(recurrence(ending="none", unit="none"), skip="recurrence")
