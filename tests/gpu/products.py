"""The shared seeded weights, with a worst-case comparison that suits 16-bit types."""

import numpy as np
from ml_dtypes import finfo

from tests.kernels.weights import random_weight


def make_layer(n, k, bits=4, block_size=32, zero_point="none", dtype="float16", bias=True):
    return random_weight(n, k, bits, block_size, zero_point, dtype, bias)


def rows_for(layer, m, dtype=None):
    return np.random.default_rng(m).standard_normal((m, layer.k)).astype(dtype or layer.scales.dtype)


def assert_product(layer, a, result):
    """Each element is within what rounding its weights and itself can do, as independent errors."""
    expected = layer.product(a)
    assert (result.dtype, result.shape) == (a.dtype, expected.shape)
    epsilon = float(finfo(a.dtype).eps) * (4 if a.dtype == np.float32 else 1)
    bound = epsilon * (2 * np.sqrt(a.astype(np.float64) ** 2 @ layer.dense().T ** 2) + np.abs(expected))
    assert np.all(np.abs(result.astype(np.float64) - expected) <= bound)
