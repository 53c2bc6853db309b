"""TiledAttention with an expansion, against its numpy reference."""

import numpy as np
import pytest

from fuser.kernels import layers
from tests.kernels.layers import attention_model, random_attention
from tests.kernels.weights import activations, needs_native, random_weight
from tests.running import assert_close, run

pytestmark = [needs_native, pytest.mark.usefixtures("each_isa")]


def random_latent(seed):
    """A random attention of one key head, whose queries get more features at their start."""
    inputs, attributes = random_attention(seed)
    if attributes["kv_heads"] > 1:
        return None
    rng, heads, q = np.random.default_rng(seed), attributes["heads"], inputs["q"]
    more, value_size, latent = rng.choice([1, 16, 19]), rng.choice([2, 21]), inputs["v"].shape[-1]
    by_head = q if q.ndim == 4 else q.reshape(*q.shape[:2], heads, -1)
    wider = np.concatenate([rng.standard_normal((*by_head.shape[:3], more)).astype(q.dtype), by_head], axis=3)
    inputs["q"] = wider if q.ndim == 4 else wider.reshape(*q.shape[:2], -1)
    matrix = rng.standard_normal((heads * (more + value_size), latent)) / np.sqrt(latent * more)
    return inputs | {"expansion": matrix.astype(rng.choice([q.dtype, np.float32]))}, attributes


@pytest.mark.slow
def test_random_forms_match_the_reference_on_any_number_of_threads():
    for seed, (inputs, attributes) in enumerate(filter(None, map(random_latent, range(120)))):
        model = attention_model(inputs, shapes=seed % 2, **attributes)
        (y, *presents), (expected, *caches) = run(*model), layers.attention(**inputs, **attributes)
        assert_close(y, expected, 1e-5, pointwise=True, message=f"case {seed}")
        for present, cache in zip(presents, caches, strict=True):
            np.testing.assert_array_equal(present, cache, strict=True)
        np.testing.assert_array_equal(run(*model, threads=3)[0], y)


def plain(tokens, keys):
    inputs = {"q": activations(2, 3, tokens, 20), "k": activations(2, 1, keys, 8, seed=2)}
    return inputs | {"v": activations(2, 1, keys, 64, seed=3)}, {"heads": 3, "kv_heads": 1, "scale": 0.02}


@pytest.mark.parametrize(("tokens", "keys"), [(1, 300), (40, 40), (2, 0), (0, 5)])
@pytest.mark.parametrize(("bits", "value_size"), [(4, 8), (8, 20)])
def test_a_tiled_expansion(tokens, keys, bits, value_size):
    """With 8, the second head's values start a tile, and the others' do not."""
    (inputs, attributes), weight = plain(tokens, keys), random_weight(3 * (12 + value_size), 64, bits)
    form = weight.layout.attributes() | {"N": [weight.n], "accuracy": "exact"}
    model, feed = attention_model(inputs | {"expansion": weight.blob()}, **attributes, **form)
    assert_close(run(model, feed)[0], layers.attention(**inputs, expansion=weight.dense(), **attributes)[0])


@pytest.mark.parametrize(
    ("shape", "changes", "message"),
    [
        ((66, 63), {}, "expansion must be"),
        ((67, 64), {}, "expansion must be"),
        ((36, 64), {}, "expansion must be"),
        ((66, 64), {"k": activations(2, 1, 5, 20)}, "less than Q's head size"),
        ((66, 64), {"beams": np.array(1)}, "cannot go with beams"),
    ],
)
def test_sizes_are_checked(shape, changes, message):
    inputs, attributes = plain(1, 5)
    with pytest.raises(Exception, match=message):
        run(*attention_model(inputs | {"expansion": activations(*shape)} | changes, **attributes))
