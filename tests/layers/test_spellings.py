"""Each spelling alone, and then seeded mixtures of them, with and without one breaking change."""

from random import Random

import pytest

from tests.layers import activations, attentions, norms, rotaries, scores
from tests.layers.building import SETTINGS
from tests.layers.comparing import assert_all_fused, fused, fused_alike
from tests.layers.composing import (
    BREAKING,
    model_of,
    random_choices,
    rounding_of,
    spelled,
    variations,
    whole_layer,
)


@pytest.mark.parametrize(("kind", "option"), [("norm", "rms"), *variations(norms.CHOICES)])
@pytest.mark.parametrize("dtype", SETTINGS["dtype"])
def test_a_norm_is_fused(kind, option, dtype):
    spelling = spelled(dtype=dtype, **{kind: option})
    layers = fused_alike(model_of(norms.norm, spelling))
    assert_all_fused(layers, norm=1)
    assert layers[0].description == ("layer norm" if spelling.norm.startswith("layer") else "RMS norm")


@pytest.mark.parametrize(("kind", "option"), [("curve", "SiLU"), *variations(activations.CHOICES)])
@pytest.mark.parametrize("dtype", SETTINGS["dtype"])
def test_an_activation_is_fused(kind, option, dtype):
    spelling = spelled(dtype=dtype, **{kind: option})
    layers = fused_alike(model_of(activations.feed_forward, spelling))
    assert_all_fused(layers, activation=1)
    assert layers[0].description == "gated " * (spelling.gate != "none") + spelling.curve.partition(":")[0]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "option"), variations(rotaries.CHOICES))
def test_a_rotary_is_fused(kind, option):
    spelling = spelled(mask="none", kv_heads=4, **{kind: option})
    layers = fused_alike(model_of(attentions.attention, spelling))
    assert_all_fused(layers, attention=1, rotary=0 if option == "none" else 2)
    assert {layer.operator for layer in layers} == {"TiledAttention"}


@pytest.mark.parametrize(("kind", "option"), variations(attentions.CHOICES | scores.CHOICES))
def test_an_attention_is_fused(kind, option):
    assert_all_fused(
        fused_alike(model_of(attentions.attention, spelled(rotary="none", **{kind: option}))), attention=1
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "choices",
    [{"bias": "alibi"}, {"mask": "selected"}, {"mask": "selected_then_added"}, {"softmax": "unshifted"}],
    ids=str,
)
def test_in_float16_a_row_that_sees_no_key_keeps_its_result(choices):
    spelling = spelled(dtype="float16", rotary="none", **choices)
    assert_all_fused(fused_alike(model_of(attentions.attention, spelling)), attention=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "choices", [{"mask": "multiplied", "bias": "relative"}, {"softmax": "unshifted"}], ids=str
)
def test_the_check_draws_no_values_that_the_original_cannot_take(choices):
    assert_all_fused(fused_alike(model_of(attentions.attention, spelled(**choices))), attention=1)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "option"), BREAKING)
def test_a_look_alike_keeps_its_results(kind, option):
    part = {"norm": norms.norm, "curve": activations.feed_forward}.get(kind, attentions.attention)
    layers = fused_alike(model_of(part, spelled(**{"rotary": "none", kind: option})))
    if kind in ("norm", "softmax"):
        assert not fused(layers, "norm" if kind == "norm" else "attention")
    elif kind == "curve":
        assert not fused(layers, "activation")
    else:
        assert len(fused(layers, "attention")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_mixture_of_spellings_is_fused(seed):
    spelling = spelled(**random_choices(Random(seed)) | {"opset": SETTINGS["opset"][1 + seed]})
    layers = fused_alike(model_of(whole_layer, spelling), thorough=seed % 2, rounding=rounding_of(spelling))
    copies = 2 if spelling.place == "branch" else 1
    counts = {
        "attention": 1,
        "rotary": 2 * (spelling.rotary != "none"),
        "norm": 2 + 2 * (spelling.on_heads == "norm"),
    }
    # A lone ReLU is left as the one node that it is.
    if spelling.gate != "none" or not spelling.curve.startswith("ReLU"):
        counts["activation"] = 1
    assert_all_fused(layers, **{kind: copies * count for kind, count in counts.items()})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 104))
def test_a_mixture_with_one_breaking_change_keeps_its_results(seed):
    random = Random(seed)
    spelling = spelled(**random_choices(random) | dict([random.choice(BREAKING)]))
    assert fused_alike(model_of(whole_layer, spelling), thorough=seed % 2, rounding=rounding_of(spelling))
