"""TiledAttention on an int8 cache, on every instruction set that runs."""

import numpy as np
import pytest

from fuser.kernels import layers
from fuser.kernels.byte_rows import decode, encode
from tests.kernels.layers import attention_model, random_attention
from tests.kernels.weights import activations, needs_native
from tests.running import assert_close, run

pytestmark = [needs_native, pytest.mark.usefixtures("each_isa")]
FORM = {"heads": 3, "kv_heads": 1, "scale": 0.125}


def step(tokens=1, past=300, size=64):
    shapes = {
        "q": (3, tokens),
        "k": (1, tokens),
        "v": (1, tokens),
        "past_key": (1, past),
        "past_value": (1, past),
    }
    return {
        name: activations(1, *shape, size, seed=seed) for seed, (name, shape) in enumerate(shapes.items())
    }


def in_bytes(inputs):
    return inputs | {name: encode(inputs[name]) for name in ("past_key", "past_value")}


@pytest.mark.slow
def test_random_forms_match_the_reference_on_any_number_of_threads():
    forms = (random_attention(seed) for seed in range(130))
    forms = [
        x
        for x in forms
        if all(x[0].get(n, np.empty(1)).shape[-1] % 4 == 0 for n in ("past_key", "past_value"))
    ]
    forms = [(in_bytes(inputs), attributes) for inputs, attributes in forms if "expansion" not in inputs]
    assert len(forms) > 25
    for number, (inputs, attributes) in enumerate(forms):
        model = attention_model(inputs, shapes=number % 2, **attributes)
        (y, *presents), (expected, *caches) = run(*model), layers.attention(**inputs, **attributes)
        # Now and then a number is rounded to the other of its two codes.
        assert_close(y, expected, 5e-3, message=f"form {number}")
        for present, cache in zip(presents, caches, strict=True):
            assert_close(decode(present), decode(cache), 1 / 127, message=f"form {number}")
        if number % 5 == 0:
            np.testing.assert_array_equal(run(*model, threads=3)[0], y)


@pytest.mark.parametrize("tokens", [1, 2, 40])
@pytest.mark.parametrize("size", [4, 64, 80, 576])
def test_the_result_is_that_of_the_rows_that_it_wrote(tokens, size):
    inputs = in_bytes(step(tokens, 301, size))
    y, keys, values = run(*attention_model(inputs, **FORM))
    assert_close(y, layers.attention(inputs["q"], decode(keys), decode(values), **FORM)[0], 3e-4)


def test_an_outlying_feature_costs_the_others_little():
    inputs = step()
    inputs["past_key"][..., 5] += 100
    inputs["k"][..., 5] += 100
    y, *_ = run(*attention_model(in_bytes(inputs), **FORM))
    groups = inputs["past_key"].reshape(1, 1, -1, 2, 32)
    scales = np.abs(groups).max(-1, keepdims=True) / 127
    by_groups = inputs | {"past_key": (np.rint(groups / scales) * scales).reshape(1, 1, -1, 64)}
    exact, unspread = (layers.attention(**each, **FORM)[0] for each in (inputs, by_groups))
    assert np.linalg.norm(y - exact) < np.linalg.norm(unspread - exact) / 3


@pytest.mark.parametrize("tokens", [1, 40])
def test_unused_rows_may_hold_anything(tokens):
    inputs = in_bytes(step(tokens)) | {"past_lengths": np.array([71]), "total_length": np.array(71 + tokens)}
    expected, *_ = run(*attention_model(inputs, **FORM))
    for name in ("past_key", "past_value"):
        inputs[name][:, :, 71:] = -1  # as a scale, that is NaN
    np.testing.assert_array_equal(run(*attention_model(inputs, **FORM))[0], expected)


def test_zeros_are_rows_of_zeros():
    inputs = step()
    zeros = {name: np.zeros((1, 1, 300, 66), np.int8) for name in ("past_key", "past_value")}
    expected = layers.attention(**inputs | {name: 0 * inputs[name] for name in zeros}, **FORM)[0]
    assert_close(run(*attention_model(inputs | zeros, **FORM))[0], expected, 0.03)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_reaches_the_result(name):
    inputs = in_bytes(step())
    inputs[name][..., 3] = np.nan
    assert np.isnan(run(*attention_model(inputs, **FORM))[0]).all()


@pytest.mark.parametrize(
    ("size", "stored", "message"), [(64, 64, "past_key must be"), (6, 8, "multiples of 4")]
)
def test_a_cache_of_the_wrong_size_is_refused(size, stored, message):
    pasts = {name: np.zeros((1, 1, 3, stored), np.int8) for name in ("past_key", "past_value")}
    with pytest.raises(Exception, match=message):
        run(*attention_model(step(size=size) | pasts, shapes=False, **FORM))
