"""TiledAttention with `attention_accuracy="int8"`, against the reference and against its own float32."""

import os

import numpy as np
import pytest

from fuser.kernels import layers
from tests.kernels.layers import LOWEST, attention_model, random_attention
from tests.kernels.weights import activations, needs_native
from tests.running import run

pytestmark = [needs_native, pytest.mark.usefixtures("each_isa")]
FORM = {"heads": 2, "kv_heads": 2, "scale": 0.125}
MOST_ERROR = 0.02


def plain(tokens=100, keys=300, size=64):
    lengths = {"q": tokens, "k": keys, "v": keys}
    return {name: activations(1, 2, lengths[name], size, seed=seed) for seed, name in enumerate(lengths)}


def attend(inputs, accuracy="int8", threads=1, **attributes):
    model = attention_model(inputs, attention_accuracy=accuracy, **FORM | attributes)
    return run(*model, threads=threads)[0]


def error(y, expected):
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(y[~is_finite], expected[~is_finite])
    y, expected = (x[is_finite].astype(np.float64) for x in (y, expected))
    return np.linalg.norm(y - expected) / (np.linalg.norm(expected) or 1)


@pytest.fixture
def check():
    """Also that integers were used, so that no case passes by staying in floats."""

    def check(inputs, **attributes):
        y, exact = attend(inputs, **attributes), attend(inputs, "exact", **attributes)
        assert error(y, exact) < MOST_ERROR
        assert np.array_equal(y, exact) == (os.environ["ONNX_FUSER_ISA"] == "portable")
        return y

    return check


@pytest.mark.slow
def test_random_forms_stay_near_the_reference_on_any_number_of_threads():
    for seed in range(60):
        inputs, attributes = random_attention(seed)
        y = attend(inputs, **attributes)
        assert error(y, layers.attention(**inputs, **attributes)[0]) < MOST_ERROR, f"seed {seed}"
        np.testing.assert_array_equal(attend(inputs, threads=3, **attributes), y)


def test_a_sequence_gives_the_same_bits_in_a_batch_of_many_heads(check):
    inputs = plain(70, 70)
    batch = {name: np.repeat(x, 13, 0) for name, x in inputs.items()}
    np.testing.assert_array_equal(attend(batch, threads=2), np.repeat(check(inputs), 13, 0))


@pytest.mark.parametrize("size", [2, 32, 64, 130])
def test_the_largest_products_do_not_overflow(check, size):
    inputs = plain(100, 100, size)
    signs = np.sign(inputs["q"])
    check({"q": signs, "k": signs, "v": np.sign(inputs["v"])}, scale=1 / size)
    check({"q": signs, "k": -signs, "v": signs}, scale=1 / size)


def test_large_means_and_outlying_features_cost_no_precision(check):
    inputs = plain()
    inputs["k"][..., 3] += 300
    inputs["q"][..., 7] += 20
    inputs["k"][..., 11] *= 100
    inputs["q"][..., 11] /= 100
    inputs["v"] += 1000
    assert error(check(inputs) - 1000, attend(inputs, "exact") - 1000) < MOST_ERROR


@pytest.mark.parametrize("sink_value", [0, 1])
def test_small_weights_beside_a_sink_are_kept(check, sink_value):
    """Each is a thousandth of the first key's, and together they outweigh it."""
    inputs = plain(keys=1500) | {"bias": np.where(np.arange(1500), 0, 7).astype("f4").reshape(1, 1, 1, -1)}
    inputs["v"][:, :, 0] *= sink_value
    check(inputs)


@pytest.mark.parametrize("junk", [3, 1e6])
def test_padding_changes_no_bit_of_a_real_token(check, junk):
    inputs = plain(200, 200) | {
        "bias": np.where(np.arange(200) < 101, 0, LOWEST).astype("f4")[None, None, None]
    }
    y = check(inputs)
    for name in "kv":
        inputs[name][:, :, 101:] *= junk
    inputs["q"][:, :, 101:] *= -1
    np.testing.assert_array_equal(attend(inputs)[:, :101], y[:, :101])


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("token", [97, 98, 99])
@pytest.mark.parametrize("factor", [30, 1e6, 1e30])
def test_a_huge_later_token_does_not_spoil_earlier_ones(name, token, factor):
    inputs = plain(100, 100)
    expected = attend(inputs, "exact", causal=1)
    inputs[name][:, :, token] *= factor
    assert error(attend(inputs, causal=1)[:, :token], expected[:, :token]) < MOST_ERROR


def test_the_unused_end_of_a_shared_cache_is_not_read(check):
    cache = plain()
    inputs = plain(70, 70) | {"past_key": cache["k"], "past_value": cache["v"]}
    cache["k"][:, :, 33:] = cache["v"][:, :, 33:] = np.nan
    check(inputs | {"past_lengths": np.array([33]), "total_length": np.array([103])}, causal=1)


@pytest.mark.parametrize("guard", [0, 1])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_inf_and_nan_come_out_as_they_do_in_floats(name, value, guard):
    inputs = plain() | {"bias": np.zeros((1, 2, 100, 300), np.float32)}
    inputs[name][0, 0, -1, 3] = value
    assert error(attend(inputs, guard=guard), attend(inputs, "exact", guard=guard)) < MOST_ERROR


@pytest.mark.parametrize("guard", [0, 1])
@pytest.mark.parametrize("level", [-1e4, LOWEST, -np.inf])
def test_so_does_a_row_that_sees_no_key(level, guard):
    inputs = plain() | {"bias": np.zeros((1, 1, 100, 300), np.float32)}
    inputs["bias"][:, :, 40] = level
    np.testing.assert_array_equal(
        attend(inputs, guard=guard)[:, 40], attend(inputs, "exact", guard=guard)[:, 40]
    )


def test_scores_too_large_for_8_bits_stay_in_floats():
    np.testing.assert_array_equal(attend(plain(), scale=10.0), attend(plain(), "exact", scale=10.0))


def test_an_unknown_accuracy_is_refused():
    with pytest.raises(Exception, match="attention_accuracy"):
        attend(plain(), "int4")
