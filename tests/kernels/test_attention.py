"""TiledAttention against its numpy reference, on every instruction set that runs."""

import numpy as np
import pytest

from fuser.kernels import layers
from tests.kernels.layers import LOWEST, ROUNDING, attention_model, random_attention
from tests.kernels.weights import activations, needs_native
from tests.running import assert_close, run

pytestmark = [needs_native, pytest.mark.usefixtures("each_isa")]
each_kernel = pytest.mark.parametrize("tokens", [1, 100])
FORM = {"heads": 2, "kv_heads": 1, "scale": 0.25}


def plain(tokens, keys=600):
    return {
        "q": activations(1, 2, tokens, 16),
        "k": activations(1, 1, keys, 16, seed=2),
        "v": activations(1, 1, keys, 16, seed=3),
    }


def check(inputs, **attributes):
    (y,) = run(*attention_model(inputs, **FORM | attributes))
    assert_close(y, layers.attention(**inputs, **FORM | attributes)[0], 1e-5, pointwise=True)
    return y


@pytest.mark.slow
def test_random_forms_match_the_reference_on_any_number_of_threads():
    for seed in range(150):
        inputs, attributes = random_attention(seed)
        model = attention_model(inputs, shapes=seed % 2, **attributes)
        (y, *presents), (expected, *caches) = run(*model), layers.attention(**inputs, **attributes)
        assert_close(y, expected, 1e-5, pointwise=True, message=f"seed {seed}")
        for present, cache in zip(presents, caches, strict=True):
            np.testing.assert_array_equal(present, cache, strict=True)
        if seed % 5 == 0:
            np.testing.assert_array_equal(run(*model, threads=3)[0], y)


def packed(inputs, seed):
    """The same inputs with only some of their tokens, in one row: padded on either side, or with holes."""
    rng, (batch, *_, length, _) = np.random.default_rng(seed), inputs["q"].shape
    left, right = rng.integers(0, length // 3 + 1, (2, rng.choice([1, batch]), 1))
    places = np.arange(length)
    tokens = (places >= left) & (places < length - right) & (rng.random((batch, length)) >= seed % 2 * 0.2)

    def real(x):
        x = x.swapaxes(1, 2).reshape(batch, length, -1) if x.ndim == 4 else x
        return np.broadcast_to(x, (batch, length, x.shape[2]))[tokens][None]

    by_token = inputs.keys() & {"q", "k", "v", "cos", "sin", "query_cos", "query_sin"}
    return inputs | {name: real(inputs[name]) for name in by_token} | {"tokens": tokens}


@pytest.mark.slow
@pytest.mark.parametrize(("accuracy", "tolerance"), [("exact", 1e-5), ("int8", 0.05)])
def test_random_forms_of_packed_tokens(accuracy, tolerance):
    for seed in range(200):
        inputs, attributes = random_attention(seed)
        if "past_key" in inputs or inputs["q"].shape[-2] != inputs["k"].shape[-2]:
            continue
        inputs, attributes = packed(inputs, seed), attributes | {"window": 0}
        model = attention_model(inputs, attention_accuracy=accuracy, **attributes)
        (y,), (expected,) = run(*model), layers.attention(**inputs, **attributes)
        assert_close(y, expected, tolerance, pointwise=accuracy == "exact", message=f"seed {seed}")
        np.testing.assert_array_equal(run(*model, threads=3)[0], y)


@each_kernel
def test_rows_that_see_no_key(tokens):
    # The scores are multiples of 1/4, so that their rounding under a mask has one right answer.
    inputs = {name: np.rint(x) for name, x in plain(tokens).items()}
    even = np.broadcast_to(np.tile(inputs["v"].mean(2), 2), (1, tokens, 32))

    def under(level, **attributes):
        return check(inputs | {"bias": np.full((1, 1, 1, 600), level, np.float32)}, **attributes)

    assert_close(under(LOWEST), even, ROUNDING, pointwise=True)
    assert_close(under(-1e9), even, ROUNDING, pointwise=True)
    assert_close(under(-1e4), check(inputs), 1e-5, pointwise=True)
    assert np.isnan(under(-np.inf)).all()
    assert not under(-np.inf, guard=1).any()
    assert_close(
        check(inputs | {"keep": np.zeros((1, 1, 1, 1), bool)}, fill=-1e30), even, ROUNDING, pointwise=True
    )


@each_kernel
@pytest.mark.parametrize("level", [-1e4, -1e9, LOWEST])
def test_a_hidden_key_that_outweighs_its_mask_is_not_skipped(tokens, level):
    inputs = plain(tokens)
    inputs["q"][..., 0], inputs["k"][..., 0], inputs["k"][0, 0, 500, 0] = 1, -200, -level
    inputs["q"][..., 1:] = 0
    inputs["bias"] = np.where(np.arange(600) < 70, 0, level).astype(np.float32).reshape(1, 1, 1, -1)
    y = check(inputs, scale=1.0)
    assert_close(y[0, 0, :16], inputs["v"][0, 0, 500], ROUNDING, pointwise=True)


@each_kernel
@pytest.mark.parametrize(("dtype", "level"), [("float32", LOWEST), ("float16", -1e4)])
def test_nor_is_one_at_the_unused_end_of_a_static_cache(tokens, dtype, level):
    cache = plain(tokens)
    inputs = plain(tokens, tokens) | {
        "past_key": cache["k"].astype(dtype),
        "past_value": cache["v"].astype(dtype),
    }
    inputs["q"][..., 0], inputs["k"][..., 0], inputs["past_key"][0, 0, 500, 0] = 1, -200, -level
    inputs["q"][..., 1:] = 0
    inputs["bias"] = np.where(np.arange(600) < tokens, 0, level).astype(np.float32).reshape(1, 1, 1, -1)
    y, *_ = run(*attention_model(inputs | {"places": np.arange(tokens)[None]}, **FORM | {"scale": 1.0}))
    assert_close(y[0, 0, :16], inputs["past_value"][0, 0, 500].astype(np.float32), ROUNDING, pointwise=True)


@each_kernel
@pytest.mark.parametrize("guard", [0, 1])
@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_nan_is_passed_on(tokens, name, guard):
    inputs = plain(tokens) | {"bias": np.zeros((1, 2, tokens, 600), np.float32)}
    inputs[name][0, 0, -1, 3] = np.nan
    assert np.isnan(check(inputs, guard=guard)).any() == (name == "v" or not guard)


@pytest.mark.parametrize(
    ("batch", "tokens", "keys", "past"), [(0, 2, 2, 3), (2, 0, 3, 4), (2, 3, 0, 0), (1, 2, 0, 5)]
)
def test_empty_tensors(batch, tokens, keys, past):
    inputs = {
        "q": activations(batch, tokens, 8),
        "k": activations(batch, keys, 4),
        "v": activations(batch, keys, 5),
    }
    inputs |= {"past_key": activations(batch, 1, past, 4), "past_value": activations(batch, 1, past, 5)}
    inputs["bias"] = activations(batch, 1, tokens, past + keys)
    for y, expected in zip(
        run(*attention_model(inputs, **FORM)), layers.attention(**inputs, **FORM), strict=True
    ):
        assert_close(y, expected, ROUNDING, pointwise=True)


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("longer", ["q", "k", "v", "bias", "cos", "sin"])
def test_a_batch_of_one_broadcasts(longer, cached, tokens):
    rows = {"q": (tokens, 32), "k": (tokens, 16), "v": (tokens, 16), "cos": (tokens, 8), "sin": (1, 8)}
    rows["bias"] = 1, tokens, tokens + 600 * cached
    batches = {name: 3 if name == longer else 1 for name in rows}
    if cached:
        rows |= dict.fromkeys(("past_key", "past_value"), (1, 600, 16))
        batches |= {"past_key": max(batches[x] for x in ("k", "cos", "sin")), "past_value": batches["v"]}
    inputs = {name: activations(batches[name], *rows[name], seed=seed) for seed, name in enumerate(rows)}
    form = FORM | {"rotary_width": 16, "broadcast": 1}
    found = run(*attention_model(inputs, shapes=True, **form), threads=2)
    for got, want in zip(found, layers.attention(**inputs, **form), strict=True):
        assert_close(got, want, 2e-5, pointwise=True)


@pytest.mark.parametrize("tokens", [1, 70])
def test_one_query_and_one_key_broadcast_to_the_mask(tokens):
    inputs = plain(1) | {"k": activations(1, 1, 1, 16), "bias": activations(1, 1, tokens, 600)}
    assert check(inputs, broadcast=1).shape == (1, tokens, 32)


def test_without_new_keys_the_queries_are_the_last_positions_of_a_shared_cache():
    whole, none = plain(3, 10), np.zeros((1, 0, 16), np.float32)
    inputs = {"q": whole["q"], "k": none, "v": none, "past_key": whole["k"], "past_value": whole["v"]}
    inputs |= {"past_lengths": np.array([8]), "total_length": np.array([8])}
    seen = np.arange(10) <= np.arange(5, 8).reshape(1, 1, 3, 1)
    for y, *_ in (
        run(*attention_model(inputs, causal=1, **FORM)),
        layers.attention(**inputs, causal=1, **FORM),
    ):
        assert_close(y, layers.attention(**whole, keep=seen, **FORM)[0], 1e-5, pointwise=True)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("sounds", "beams", "tokens"), [(1, 1, 1), (2, 4, 1), (1, 3, 4), (2, 2, 70), (0, 4, 1)]
)
def test_beams_read_the_keys_and_values_of_their_first_row(sounds, beams, tokens, dtype):
    batch = sounds * beams
    inputs = {"q": activations(batch, tokens, 32), "k": activations(batch, 1, 600, 16, seed=2).astype(dtype)}
    inputs["v"] = activations(batch, 600, 24, seed=3).astype(dtype)
    given = inputs | {"beams": np.array([beams])}
    y = check(given)
    first = np.arange(batch) // beams * beams
    assert_close(y, check(inputs | {x: inputs[x][first] for x in "kv"}), 1e-5, pointwise=True)
    np.testing.assert_array_equal(run(*attention_model(given, **FORM), threads=3)[0], y)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"beams": np.array([0])}, "beams must be from 1"),
        ({"beams": np.array([3])}, "beams must be a divisor of the batch, 4"),
        ({"beams": np.array([2, 2])}, "beams must be one number"),
        ({"q": activations(4, 2, 3, 16)}, r"Q must be \[4, 3, 32\]"),
        ({"q": activations(1, 3, 32)}, r"Q must be \[4, 3, 32\]"),
        ({"bias": activations(1, 1, 1, 5)}, "beams cannot go with"),
    ],
)
def test_beams_that_do_not_fit_are_refused(changes, message):
    inputs = {"q": activations(4, 3, 32), "k": activations(4, 5, 16), "v": activations(4, 5, 16)}
    with pytest.raises(Exception, match=message):
        run(*attention_model(inputs | {"beams": np.array([2])} | changes, broadcast=1, **FORM))
