"""Blocks of experts are found in every spelling, and left where one node would give other results."""

import numpy as np
import pytest

import fuser
from tests.layers import experts
from tests.layers.comparing import feeds_of, fused, fused_alike, targets
from tests.layers.experts import SPELLINGS, WIDTH, Block, total
from tests.running import assert_close, run
from tests.weights.checking import nodes


def assert_fused(model, description=None, **options):
    layers = [x for x in fused_alike(model, **options) if x.kind == "experts"]
    assert layers and all(x.status == "fused" and description in (None, x.description) for x in layers), (
        layers
    )


def reason_for(model):
    (layer,) = [x for x in fuser.explain(model, target=targets()[0]).layers if x.kind == "experts"]
    assert layer.status == "left"
    return layer.reason


VARIANTS = [
    {"gating": "clamped", "pairs": "interleaved", "bias": True, "opset": 12},
    {"gating": "geglu", "pairs": "halves", "weights": "int4", "place": "branch", "chosen": 3},
    {"gating": "relu2", "dtype": "float16", "sizes": "fixed", "chosen": 1},
]


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant["gating"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling, variant):
    b = Block(count=3, **variant)
    model = b.model(SPELLINGS[spelling](b))
    feeds = list(feeds_of(model))[:3]
    # All scores of a row of zeros tie.
    feeds[1]["x"][0] = 0
    assert_fused(model, feeds=feeds)


@pytest.mark.slow
def test_an_activation_that_is_one_node_is_read_on_a_stock_target():
    b = Block(count=3, gating=lambda gate, up: gate.Gelu(approximate="tanh") * up, opset=20)
    model = b.model(experts.masked(b))
    assert fused(fuser.explain(model).layers, "experts")
    assert_fused(model)


def weights_before_down(b):
    return total(b.own_mlp(b.x, before_down=lambda x, e=e: x * b.weight_of(e)) for e in range(b.count))


def weights_on_the_input(b):
    rows = b.x.unsqueeze(0) * b.scattered(-np.inf).Sigmoid().permute(1, 0).unsqueeze(2)
    return b.mlp(rows, lambda x, *sizes: x @ b.stack(*sizes), None).reduce("Sum", 0, keep=0)


def scores_under_a_mask(b):
    mask = b.ids.unsqueeze(2).test("Equal", np.arange(b.count)).to("float32").reduce("Sum", 1, keep=0)
    return experts.batched(b, b.scores * mask * 2.5)


def softmax_of_the_chosen(b):
    return experts.batched(b, b.scattered(-np.inf).Softmax(axis=1))


def normalized_after_the_scatter(b):
    weights = b.scattered()
    return experts.batched(b, weights / (weights.reduce("Sum") + 1e-6) / 2)


def with_a_scale_for_each_expert(b):
    b.weights = b.weights * b.g.constant(b.g.noise(b.count)).Gather(b.ids)
    return experts.sorted_rows(b)


def einsums(b):
    def product(x, *sizes):
        equation = "th,ehi->tei" if x is b.x else "teh,ehi->tei"
        return x.Einsum(b.stack(*sizes), equation=equation)

    return b.mlp(b.x, product, None).Einsum(b.scattered(), equation="teh,te->th")


def onto_a_shared_expert(b):
    return total([b.own_mlp(b.x), *(b.own_mlp(b.x) * b.weight_of(e) for e in range(b.count))])


def with_experts_that_only_copy(b):
    return total((b.own_mlp(b.x) if e < 3 else b.x) * b.weight_of(e) for e in range(b.count))


def in_another_order(b):
    return total(b.own_mlp(b.x) * b.weight_of(e) for e in (3, 0, 4, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "count"),
    [
        (weights_before_down, 5),
        (weights_on_the_input, 5),
        (scores_under_a_mask, 5),
        (softmax_of_the_chosen, 5),
        (normalized_after_the_scatter, 5),
        (with_a_scale_for_each_expert, 5),
        (einsums, 5),
        (onto_a_shared_expert, 5),
        (with_experts_that_only_copy, 3),
        (in_another_order, 4),
    ],
)
def test_structures(write, count):
    b = Block()
    assert_fused(b.model(write(b)), f"2 of {count} gated experts")


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["float", "int4"])
def test_what_is_unfused_is_fused_again(weights):
    b, target = Block(gating="clamped", bias=True, weights=weights), targets()[0]
    model = b.model(experts.masked(b))
    assert_fused(fuser.unfuse(fuser.fuse(model, target=target).model).model)


@pytest.mark.slow
def test_a_second_run_changes_nothing():
    b = Block(count=3)
    assert_fused(b.model(experts.sorted_rows(b)), thorough=True)


@pytest.mark.slow
def test_a_second_stock_run_keeps_products_of_8_bits():
    b = Block(count=3)
    once = fuser.fuse(b.model(experts.masked(b)), quantize="int8", accuracy="exact").model
    assert fuser.fuse(once).model == once


@pytest.mark.slow
@pytest.mark.parametrize("target", ["fuser", "onnxruntime"])
@pytest.mark.parametrize("spelling", ["masked", "gathered"])
def test_a_block_that_was_skipped_is_fused_later(spelling, target):
    b = Block(weights="int4")
    targets()
    earlier = fuser.fuse(b.model(SPELLINGS[spelling](b)), target=target, skip="experts")
    assert not fused(earlier.report.layers, "experts")
    assert_fused(earlier.model)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["masked", "gathered", "sorted_rows"])
def test_an_expert_that_is_named_twice_counts_twice(spelling):
    b = Block(count=3, ids="twice")
    assert_fused(b.model(SPELLINGS[spelling](b)))


@pytest.mark.parametrize("spelling", ["batched", "looped"])
def test_a_scatter_that_would_lose_a_repeated_id_is_left(spelling):
    b = Block(count=3, ids="twice")
    assert "does not add up" in reason_for(b.model(SPELLINGS[spelling](b))).message


@pytest.mark.slow
@pytest.mark.parametrize(("fill", "may_repeat"), [(-np.inf, False), (0, True)])
def test_a_second_choice_that_rules_out_the_first_repeats_no_id(fill, may_repeat):
    b = Block(count=3)
    first = b.scores.ArgMax(axis=1, dtype="int64")
    rest = b.scores.ScatterElements(first, b.g.constant(fill).Expand(first.Shape()), axis=1)
    b.ids = first.join(1, rest.ArgMax(axis=1, dtype="int64"))
    b.weights = b.scores.GatherElements(b.ids, axis=1)
    model = b.model(experts.looped(b))
    if may_repeat:
        assert "does not add up" in reason_for(model).message
    else:
        assert_fused(model)


@pytest.mark.slow
@pytest.mark.parametrize(("spelling", "least", "most"), [("masked", -9, 9), ("gathered", -5, 4)])
def test_given_ids_keep_their_meaning_out_of_range(spelling, least, most):
    b = Block(ids="given", sizes="fixed")
    model = b.model(SPELLINGS[spelling](b))
    feeds = list(feeds_of(model))
    for seed, feed in enumerate(feeds):
        feed["ids"] = np.random.default_rng(seed).integers(least, most + 1, feed["ids"].shape)
    assert_fused(model, feeds=feeds)


@pytest.mark.slow
def test_no_tokens():
    """In onnxruntime 1.24, a TopK and the masked spelling fail on empty tensors themselves."""
    b = Block(count=3, ids="twice")
    b.g.output(experts.gathered(b))
    assert_fused(b.g.model(), feeds=[{"x": np.zeros((2, 0, WIDTH), np.float32)}])


def test_an_idle_expert_is_not_read():
    b = Block(ids="given", sizes="fixed")
    parts = [b.own_mlp(b.x) * b.weight_of(e) for e in range(4)]
    broken = b.mlp(b.x, lambda x, *sizes: x @ np.full(sizes, np.inf), None) * b.weight_of(4)
    model = b.model(total([*parts, broken]))
    feed = next(feeds_of(model)) | {"ids": np.tile([1, 3], (2, 5, 1))}
    assert np.isnan(run(model, feed)[0]).all()
    assert np.isfinite(run(fuser.fuse(model, target=targets()[0]).model, feed)[0]).all()


@pytest.mark.slow
def test_many_experts_leave_few_nodes():
    b = Block(count=40, chosen=4)
    model = b.model(experts.masked(b))
    written, feed = fuser.fuse(model, target=targets()[0]).model, list(feeds_of(model))[-1]
    assert len(list(nodes(written))) < 10
    assert_close(run(written, feed), run(model, feed))


def with_a_capacity(b):
    return experts.looped(b, capacity=300)


def with_the_weights_swapped(b):
    b.weights = b.weights.cut(1, -1, -3, -1)
    return experts.masked(b)


def with_a_bias_after_the_weights(b):
    b.bias = True
    return weights_before_down(b)


def with_a_norm_inside(b):
    b.gating = lambda gate, up: gate / (up * up).reduce("Mean").Sqrt()
    return experts.masked(b)


def with_another_activation(b):
    b.gating = lambda gate, up: gate.Tanh() * up
    return experts.gathered(b)


def with_a_gate_that_is_no_factor(b):
    b.gating = lambda gate, up: experts.silu(gate) * up.Min(gate + 100)
    return experts.batched(b)


def with_one_expert_unlike_the_others(b):
    first = b.own_mlp(b.x) * b.weight_of(0)
    b.gating = experts.clamped
    return total([first, *(b.own_mlp(b.x) * b.weight_of(e) for e in range(1, b.count))])


@pytest.mark.parametrize(
    ("write", "code", "words"),
    [
        (with_a_capacity, "other-function", "choose the same experts"),
        (with_the_weights_swapped, "other-function", "no weighted sum"),
        (with_a_bias_after_the_weights, "other-operator", "adds a bias to a weighted row"),
        (with_a_norm_inside, "other-operator", "its ReduceMean"),
        (with_another_activation, "other-function", "activation is none of"),
        (with_a_gate_that_is_no_factor, "other-function", "activation is none of"),
        (with_one_expert_unlike_the_others, "other-function", "differ in their activations"),
    ],
)
def test_refusals(write, code, words):
    b = Block(count=3)
    reason = reason_for(b.model(write(b)))
    assert (reason.code, words in reason.message) == (code, True), reason


def with_a_queue(b, is_served, axis=0, sizes=(-1,)):
    """Each choice gets its place in its expert's queue, along that axis of the tokens."""
    chosen = b.ids.unsqueeze(2).test("Equal", np.arange(b.count)).to("float32").reduce("Sum", 1, keep=0)
    places = chosen.reshape(*sizes, b.count).CumSum(b.g.constant(axis, "int64")).reshape(-1, b.count)
    return experts.batched(b, b.scattered() * is_served(places).to("float32"))


def up_to(limit):
    return lambda places: places.test("LessOrEqual", limit)


def in_buckets(places):
    hot = places.to("int64").OneHot(40, places.g.constant([0, 1]), dtype="float32")
    return hot.reduce("Sum", 2, keep=0)


CAPACITIES = {
    "in each sequence": lambda b: with_a_queue(b, up_to(40), 1, (b.given.size(0), -1)),
    "across sequences": lambda b: with_a_queue(b, up_to(40), 0, (b.given.size(0), -1)),
    "a share": lambda b: with_a_queue(b, up_to((b.ids.size(0).to("float32") * 0.95).Ceil())),
    "by a factor": lambda b: with_a_queue(b, lambda places: up_to(1)(places * 0.025)),
    "in steps": lambda b: with_a_queue(b, lambda places: up_to(0)(places - 10 - 10 - 10 - 10)),
    "one-hot": lambda b: with_a_queue(b, in_buckets),
    "repeated": lambda b: with_a_queue(b, up_to(b.g.constant(40).expand(b.ids.size(0), 1))),
}


@pytest.mark.slow
@pytest.mark.parametrize("capacity", CAPACITIES)
def test_a_capacity_that_only_many_tokens_reach_is_found(capacity):
    b = Block(count=5)
    assert "choose the same experts" in reason_for(b.model(CAPACITIES[capacity](b))).message


def test_an_experts_result_that_is_read_elsewhere_is_left():
    b = Block(count=3)
    results = [b.own_mlp(b.x) for _ in range(b.count)]
    model = b.model(total(y * b.weight_of(e) for e, y in enumerate(results)), results[1])
    assert reason_for(model).code == "read-outside"


def test_ids_that_choose_no_experts_are_not_reported():
    b = Block()
    one_product = b.x.unsqueeze(1, 2) @ b.stack(WIDTH, WIDTH).Gather(b.ids)
    b.g.output(b.own_mlp(b.x), b.scores.GatherElements(b.ids, axis=1), one_product)
    assert not [x for x in fuser.explain(b.g.model()).layers if x.kind == "experts"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "modern/mobius_gpt_oss",
        "modern/transformers_olmoe_batched",
        "layers/optimum_qwen3_moe",
        "layers/transformers_mixtral",
    ],
)
def test_exports(shared_models, name):
    result = fuser.fuse(shared_models / f"{name}.onnx", target=targets()[0])
    assert len(fused(result.report.layers, "experts")) == 2
    assert fuser.verify(shared_models / f"{name}.onnx", result.model).passed
