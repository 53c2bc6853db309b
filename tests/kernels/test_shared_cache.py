"""TiledAttention with one buffer bound as both past and present, and in concurrent runs."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

from fuser.kernels import layers
from tests.kernels.layers import attention_model, random_attention
from tests.kernels.weights import activations, needs_native
from tests.running import assert_close, session

pytestmark = needs_native
FORM = {"heads": 4, "kv_heads": 2, "scale": 0.3, "causal": 1}
Q, K, V = (activations(2, heads, 300, 8, seed=seed) for seed, heads in enumerate((4, 2, 2)))


def step(start, end, caches, claimed=None, window=0):
    """Attend from the tokens `start` to `end`, in place. The presents are bound with the shape `claimed`."""
    fresh = {name: x[:, :, start:end].copy() for name, x in zip("qkv", (Q, K, V), strict=True)}
    lengths = {"past_lengths": np.array([start]), "total_length": np.array([end])}
    lengths |= {"past_lengths": np.full(2, start), "ends": np.full(2, end)} if window else {}
    pasts = {"past_key": caches[0], "past_value": caches[1]}
    model, feed = attention_model(fresh | lengths | pasts, window=window, **FORM)
    running = session(model, threads=2)
    binding = running.io_binding()
    for name, x in feed.items():
        binding.bind_input(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    binding.bind_output("y0")
    for name, x in zip(("y1", "y2"), caches, strict=True):
        binding.bind_output(name, "cpu", 0, x.dtype, claimed or x.shape, x.ctypes.data)
    running.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_prompt_a_second_chunk_and_single_tokens_fill_one_buffer(dtype):
    caches = np.full((2, 2, 2, 310, 8), np.nan, dtype)
    steps = [step(start, end, caches) for start, end in ((0, 200), (200, 298), (298, 299), (299, 300))]
    rounded = [x.astype(dtype).astype(np.float32) for x in (K, V)]
    assert_close(
        np.concatenate(steps, axis=1), layers.attention(Q, *rounded, **FORM)[0], 1e-5, pointwise=True
    )
    np.testing.assert_array_equal(caches[:, :, :, :300], rounded)
    assert np.isnan(caches[:, :, :, 300:]).all()


@pytest.mark.parametrize("claimed", [None, (2, 2, 11, 8)])
def test_a_buffer_that_is_too_small_is_an_error_and_is_not_written(claimed):
    memory = np.zeros((2, 2, 2, 2, 10, 8), np.float32)
    with pytest.raises(RuntimeError, match="capacity of 10 positions, and 11 are needed"):
        step(10, 11, memory[:, 0], claimed)
    assert not memory.any()


@pytest.mark.slow
def test_concurrent_runs_do_not_mix():
    for seed in range(6):
        inputs, attributes = random_attention(seed)
        model, feed = attention_model(inputs, **attributes)
        running = session(model, threads=2)
        feeds = [feed | {"q": feed["q"] * factor, "k": feed["k"] / (factor + 1)} for factor in range(8)]
        expected = [running.run(None, one)[0] for one in feeds]
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(running.run, [None] * 8, feeds))
        np.testing.assert_array_equal([result[0] for result in results], expected)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("places", [[[3, 4, 5]], [[0, -1, 7], [299, 2, 1]]])
def test_new_keys_replace_those_of_a_static_cache(places, flat):
    inputs = {name: x[:, :, :3] * 2 for name, x in zip("qkv", (Q, K, V), strict=True)}
    pasts = (x.swapaxes(1, 2).reshape(2, 300, 16) if flat else x for x in (K, V))
    inputs |= dict(zip(("past_key", "past_value"), pasts, strict=True), places=np.array(places))
    inputs["bias"] = np.where(np.arange(300) < 8, 0, -3e38).astype(np.float32).reshape(1, 1, 1, -1)
    form = FORM | {"causal": 0, "tokens_first": int(flat)}
    model, feed = attention_model(inputs, **form)
    for found, expected in zip(
        session(model).run(None, feed), layers.attention(**inputs, **form), strict=True
    ):
        assert_close(found, expected, 1e-5)
    with pytest.raises(Exception, match="places"):
        session(model).run(None, feed | {"places": feed["places"] + 300})


def test_of_several_keys_with_one_place_the_last_stays():
    new = np.arange(1 << 15, dtype=np.float32).reshape(1, 1, -1, 1) * np.ones((1, 2, 1, 8), np.float32)
    inputs = {"q": Q[:1, :, :1], "k": new, "v": new, "past_key": K[:1], "past_value": V[:1]}
    model, feed = attention_model(inputs | {"places": np.full((1, 1 << 15), 5)}, **FORM | {"causal": 0})
    loaded = session(model)
    for _ in range(10):
        np.testing.assert_array_equal(loaded.run(None, feed)[1][:, :, 5], new[:, :, -1])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_windowed_cache_drops_its_oldest_positions_in_place(dtype):
    caches, marks = np.full((2, 2, 2, 12, 8), np.nan, dtype), [0, 5, 30, *range(31, 41)]
    steps = [step(start, end, caches, window=9) for start, end in pairwise(marks)]
    q, *rounded = (x[:, :, :40] for x in (Q, *(x.astype(dtype).astype(np.float32) for x in (K, V))))
    expected = layers.attention(q, *rounded, window=9, **FORM)[0]
    assert_close(np.concatenate(steps, axis=1), expected, 1e-5, pointwise=True)
    np.testing.assert_array_equal(caches, np.array(rounded)[:, :, :, 28:])
    lengths = {"past_lengths": np.full(2, 40), "total_length": np.array([42]), "ends": np.array([42, 40])}
    inputs = {name: x[:, :, 40:42] for name, x in zip("qkv", (Q, K, V), strict=True)} | lengths
    inputs |= {"past_key": caches[0], "past_value": caches[1]}
    model, feed = attention_model(inputs, window=9, **FORM)
    assert_close(session(model).run(None, feed), list(layers.attention(**inputs, window=9, **FORM)), 1e-5)
