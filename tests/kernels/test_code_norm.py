"""8-bit codes that claim a norm, which the int8 panel kernels sum longer in integers."""

import numpy as np
import pytest

from fuser.kernels.tiled import code_norm
from tests.kernels.layers import product_model
from tests.kernels.weights import activations, error, needs_native, random_weight, tiled_model, tolerance
from tests.running import run

pytestmark = needs_native
every_block = pytest.mark.parametrize("block_size", [32, 64, 128, 512])
ROWS = 41


def weight_of(levels, block_size, zero_point="none"):
    n, k = levels.shape
    weight = random_weight(n, k, 8, block_size, zero_point)
    weight.b.reshape(n, -1)[:, :k] = levels + 128
    if zero_point == "packed":
        weight.zero_points[:] = weight.zero_points % 16 + 120
    return weight


def normal_levels(n, k):
    return np.rint(activations(n, k, seed=2) * 26).clip(-127, 127)


def product(weight, a, **changes):
    norm = code_norm(weight.b.reshape(weight.n, -1)[:, : weight.k])
    return run(tiled_model(weight, **{"accuracy": "int8", "code_norm": norm} | changes), {"a": a})[0]


def test_the_norm_is_of_alternate_pairs_in_32_steps():
    codes = np.full((3, 70), 128, np.uint8)
    codes[1, [32, 61]] = 128 + 30, 128 - 40
    codes[1, [31, 34, 64]] = 128 + 45
    assert code_norm(codes) == 50


@every_block
@pytest.mark.parametrize("zero_point", ["none", "packed"])
def test_a_ragged_product(block_size, zero_point):
    weight, a = weight_of(normal_levels(37, 1100), block_size, zero_point), activations(ROWS, 1100)
    assert error(product(weight, a), weight.product(a)) < tolerance("int8")


@every_block
@pytest.mark.parametrize("norm", [181, 300])
def test_no_sum_overflows_where_the_activations_are_the_weights(block_size, norm):
    """That is the largest product that two norms allow. Each column gathers its norm in some of its steps."""
    counts = np.arange(ROWS)[:, None] % 16 + 1
    signs = np.where(np.arange(ROWS)[:, None] < 32, 1, np.sign(activations(ROWS, 256)))
    places = np.arange(256) % 32 // 4 * 2 + np.arange(256) % 2
    levels = (places < counts) * np.minimum(norm // np.sqrt(counts), 127) * signs
    weight = weight_of(levels, block_size)
    weight.scales[:] = 1
    for a in (levels.astype(np.float32), -levels.astype(np.float32)):
        np.testing.assert_allclose(product(weight, a).diagonal(), weight.product(a).diagonal(), rtol=0.02)


@every_block
def test_an_outlier_leaves_distant_activations_their_precision(block_size):
    levels, a = normal_levels(32, 256), activations(ROWS, 256)
    levels[:, :64], a[:, 5] = 0, 100
    weight = weight_of(levels, block_size)
    assert error(product(weight, a), weight.product(a)) < tolerance("int8")


@pytest.mark.parametrize("magnitude", [0, 1e-36, 1e-32, 1e29, 1e35])
def test_activations_of_any_magnitude(magnitude):
    weight, a = weight_of(normal_levels(20, 200), 128), activations(ROWS, 200) * np.float32(magnitude)
    actual = product(weight, a)
    assert error(actual, weight.product(a)) < tolerance("int8") if magnitude else not actual.any()


@pytest.mark.parametrize("function", ["gelu", "gelu_tanh"])
def test_gelu_is_close_everywhere_and_zero_far_below(function):
    x = np.concatenate([np.linspace(-6, 6, 997), [-1e30, -50, 1e30, np.nan]]).astype(np.float32)
    inputs = {"a": np.zeros((1, 32), np.float32), "bias": x}
    rough, fine = (
        run(
            *product_model(
                [weight_of(np.zeros((len(x), 32)), 32)],
                inputs,
                function=function,
                code_norm=1,
                accuracy=accuracy,
            )
        )[0][0]
        for accuracy in ("int8", "exact")
    )
    np.testing.assert_allclose(rough, fine, atol=1.5e-4, rtol=1e-5)
    assert not rough[x <= -4].any()


@pytest.mark.parametrize("accuracy", ["exact", "int16"])
def test_the_finer_modes_take_no_notice(accuracy):
    weight, a = weight_of(normal_levels(20, 200), 128), activations(ROWS, 200)
    claimed, plain = (
        product(weight, a, accuracy=accuracy),
        product(weight, a, accuracy=accuracy, code_norm=None),
    )
    np.testing.assert_array_equal(claimed, plain)


@pytest.mark.parametrize(("bits", "block_size", "norm"), [(8, 32, 0), (8, 32, 513), (8, 16, 99), (4, 32, 99)])
def test_a_norm_that_cannot_be_is_refused(bits, block_size, norm):
    with pytest.raises(Exception, match="code_norm"):
        run(tiled_model(random_weight(16, 64, bits, block_size), code_norm=norm), {"a": activations(1, 64)})
