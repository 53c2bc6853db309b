"""Recurrence against its numpy reference, on every instruction set that runs."""

import numpy as np
import onnxruntime as ort
import pytest

from fuser.kernels import layers
from tests.kernels.recurrences import random_recurrence, recurrence_model
from tests.kernels.weights import needs_native
from tests.running import assert_close, run, session

pytestmark = needs_native
TOLERANCE = {"float32": 1e-5, "float16": 1e-3}
WIDE = {"heads": 4, "key_heads": 2, "key_size": 64, "value_size": 100, "channel_decay": 0, "dtype": "float32"}
WIDE["broadcast"] = 0


def results(inputs, form, **options):
    return run(*recurrence_model(inputs, **form), **options)


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("first", range(0, 120, 20))
def test_any_mixture_of_options(first):
    for seed in range(first, first + 20):
        inputs, form = random_recurrence(seed)
        found = run(*recurrence_model(inputs, shapes=seed % 2, **form), threads=2)
        assert_close(found, layers.recurrence(**inputs, **form), TOLERANCE, message=f"seed {seed}")


@pytest.mark.usefixtures("each_isa")
def test_many_heads_of_one_value():
    for seed in range(16):
        inputs, form = random_recurrence(seed, heads=300, value_size=1, channel_decay=0, delta=0)
        inputs["decay_scale"] = -np.random.default_rng(seed).random(300 * form["key_size"], np.float32)
        assert_close(results(inputs, form), layers.recurrence(**inputs, **form), TOLERANCE)


@pytest.mark.parametrize("empty", ["batch", "tokens"])
def test_without_tokens_the_state_is_kept(empty):
    for seed in range(6):
        inputs, form = random_recurrence(seed, **{empty: 0})
        for found, wanted in zip(results(inputs, form), layers.recurrence(**inputs, **form), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("tokens", [1, 40])
def test_the_threads_change_no_bit(tokens):
    for seed in range(3):
        inputs, form = random_recurrence(seed, tokens=tokens, batch=3, **WIDE)
        np.testing.assert_equal(results(inputs, form, threads=3), results(inputs, form))


@pytest.mark.parametrize("length", [0, 2, 37])
def test_a_padded_sequence_gets_the_bits_that_it_gets_alone(length):
    for seed in range(4):
        inputs, form = random_recurrence(seed, tokens=45, batch=1, **WIDE)
        inputs.pop("mask", None)
        kept = np.random.default_rng(seed).permutation(45) < length
        alone = {name: x[:, kept] if x.ndim == 3 else x for name, x in inputs.items()}
        for x in (x for x in inputs.values() if x.ndim == 3):
            x[:, ~kept] = np.nan
        y, present = results(inputs | {"mask": kept[None]}, form)
        np.testing.assert_equal([y[:, kept], present], results(alone, form))
        assert not y[:, ~kept].any()


@pytest.mark.parametrize("name", ["key", "value"])
def test_a_nan_reaches_no_earlier_token(name):
    inputs, form = random_recurrence(0, tokens=12, batch=1, delta=1, **WIDE)
    inputs.pop("mask", None)
    inputs[name][:, 9] = np.nan
    y, _ = results(inputs, form)
    assert np.isfinite(y[:, :9]).all()
    assert np.isnan(y[:, 9:]).all()


@pytest.mark.usefixtures("each_isa")
def test_the_gates_are_accurate_over_the_whole_range():
    x = np.concatenate([np.linspace(-80, 80, 1999), [1e30]]).astype(np.float32)[:, None, None]
    one, form = np.ones_like(x), {"heads": 1, "key_heads": 1, "key_size": 1, "value_size": 1}
    inputs = {"query": one, "key": one, "value": one, "decay": x}
    steps, _ = results(inputs | {"decay_scale": np.float32([-1])}, form | {"softplus": 1, "stepped": 1})
    np.testing.assert_allclose(steps, np.logaddexp(x.astype(np.float64), 0), rtol=5e-7)
    factors, _ = results(inputs | {"value": 0 * one, "past": one[..., None]}, form)
    np.testing.assert_allclose(factors[:-1], np.exp(x[:-1].astype(np.float64)), rtol=5e-7)


@pytest.mark.parametrize("values_first", [0, 1])
@pytest.mark.parametrize("tokens", [1, 3, 20])
def test_the_state_may_be_one_buffer_with_its_present(tokens, values_first):
    inputs, form = random_recurrence(1, tokens=tokens, delta=1, values_first=values_first, **WIDE)
    inputs["past"] = results(inputs, form)[1]
    model, feed = recurrence_model(inputs, **form)
    loaded, state = session(model, threads=2), ort.OrtValue.ortvalue_from_numpy(feed["past"].copy())
    binding, (y, present) = loaded.io_binding(), (each.name for each in model.graph.output)
    for name, x in feed.items():
        binding.bind_ortvalue_input(name, state if name == "past" else ort.OrtValue.ortvalue_from_numpy(x))
    binding.bind_output(y)
    binding.bind_ortvalue_output(present, state)
    loaded.run_with_iobinding(binding)
    np.testing.assert_equal([binding.get_outputs()[0].numpy(), state.numpy()], loaded.run(None, feed))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": (2, 12)}, "query must be"),
        ({"key": (2, 4, 6)}, r"key must be \[2, 3, 6\] or wider"),
        ({"value": (2, 3, 19)}, "value must be"),
        ({"decay": (1, 3, 4)}, "decay must be"),
        ({"past": (2, 4, 5, 3)}, r"past must be \[2, 4, 3, 5\]"),
        ({"mask": (2, 3)}, "mask must be bool"),
        ({"mask": np.ones((2, 2), bool)}, r"mask must be \[2, 3\] or wider"),
        ({"decay_scale": (5,)}, "decay_scale must be"),
        ({"gain": (5,)}, r"gain must be \[20\]"),
        ({"value_start": 1}, r"value must be \[2, 3, 21\]"),
        ({"key_start": -1}, "key_start must be from 0"),
        ({"key_heads": 3}, "multiple of key_heads"),
        ({"norm_size": 15}, "norm_size must be"),
        ({"stepped": 1, "channel_decay": 1}, "stepped needs"),
    ],
)
def test_wrong_sizes_are_refused(change, message):
    given = {"query": (2, 3, 6), "key": (2, 3, 6), "value": (2, 3, 20)} | change
    form = {"heads": 4, "key_heads": 2, "key_size": 3, "value_size": 5}
    form |= {name: x for name, x in given.items() if isinstance(x, int)}
    inputs = {name: np.ones(x, np.float32) if isinstance(x, tuple) else x for name, x in given.items()}
    with pytest.raises(Exception, match=message):
        results(inputs, form)
