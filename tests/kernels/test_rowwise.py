"""Norm, Activation and Rotary against their numpy references, on every instruction set that runs."""

import itertools

import numpy as np
import pytest

from fuser.kernels import layers
from tests.kernels.layers import ROUNDING, layer_model
from tests.kernels.weights import activations, needs_native
from tests.running import assert_close, run

pytestmark = [needs_native, pytest.mark.usefixtures("each_isa")]
each_type = pytest.mark.parametrize("dtype", ["float32", "float16"])
FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")


@each_type
def test_norm(dtype):
    forms = [{"epsilon": 1e-5}, {"centred": 1, "offset": 0.25}, {"centred": 1, "epsilon": 0.5, "floor": 1.5}]
    shapes = [(2, 3, 77), (5,), (130, 576), (0, 8), (3, 0)]
    for seed, (shape, form) in enumerate(itertools.product(shapes, forms)):
        inputs = {
            "x": activations(*shape, dtype=dtype) + 1,
            "gain": activations(shape[-1], seed=2) if seed & 1 else None,
            "bias": activations(shape[-1], seed=3) if seed & 2 else None,
            "residual": activations(*shape, dtype=dtype, seed=4) if seed & 4 == 0 else None,
        }
        y, total = layers.norm(*inputs.values(), **form)
        assert_close(
            run(*layer_model("Norm", inputs, [dtype], **form), threads=2)[0], y, ROUNDING, pointwise=True
        )
        both = run(*layer_model("Norm", inputs, [dtype] * 2, shapes=True, **form))
        assert_close(both[0], y, ROUNDING, pointwise=True)
        np.testing.assert_array_equal(both[1], total)


def test_a_norm_passes_nan_to_its_row_only():
    x = activations(2, 40)
    x[0, 39] = np.nan
    (y,) = run(*layer_model("Norm", {"x": x}, ["float32"], floor=1e-3))
    assert np.isnan(y[0]).all()
    assert np.isfinite(y[1]).all()


@pytest.mark.parametrize(("function", "alpha"), [*((name, 1.0) for name in FUNCTIONS), ("silu", 1.702)])
def test_an_activation_is_accurate_over_the_whole_range(function, alpha):
    magnitudes = np.concatenate([np.linspace(0, 20, 20001), np.geomspace(1e-30, 3.4e38, 4000)])
    x = np.concatenate([magnitudes, -magnitudes, [np.nan, np.inf]]).astype(np.float32)
    form = {"function": function, "alpha": float(np.float32(alpha))}
    (y,), expected = (
        run(*layer_model("Activation", {"x": x}, ["float32"], **form)),
        layers.activation(x, **form),
    )
    assert np.isnan(y).sum() == 1
    unit = 2.0**-23
    np.testing.assert_allclose(y, expected, rtol=4 * unit, atol=0.05 * unit)
    near_zero = abs(x) < 0.1
    np.testing.assert_allclose(y[near_zero], expected[near_zero], rtol=4 * unit, atol=1e-44)


@pytest.mark.slow
@each_type
def test_a_gated_activation(dtype):
    for function, shape in zip(FUNCTIONS, [(3, 2, 38), (2,), (70, 2000), (0, 4), (5, 64)], strict=True):
        x, up = activations(*shape, dtype=dtype), activations(*shape, dtype=dtype, seed=2)
        for halves in (0, 1, 2):
            inputs, form = {"x": x, "up": None if halves else up}, {"function": function, "halves": halves}
            (y,) = run(*layer_model("Activation", inputs, [dtype], shapes=True, **form), threads=2)
            assert_close(y, layers.activation(*inputs.values(), **form), ROUNDING, pointwise=True)


@each_type
@pytest.mark.parametrize("interleaved", [0, 1, 2, 3])
def test_rotary_is_exact(dtype, interleaved):
    for shape, width, leading, table_type in [
        ((2, 3, 5, 64), 64, (2, 1, 5), dtype),
        ((2, 5, 3, 80), 54, (5, 1), "float32"),
        ((2, 5, 3, 80), -36, (5, 1), dtype),
        ((7,), 2, (), dtype),
        ((9, 200, 44), 44, (1, 200), dtype),
        ((2, 0, 8), 8, (0,), dtype),
    ]:
        if interleaved == 3 and width % 4:
            continue
        for entries in (abs(width), abs(width) // 2):
            angles = activations(*leading, entries, dtype=table_type, seed=2)
            inputs = {"x": activations(*shape, dtype=dtype), "cos": np.cos(angles), "sin": np.sin(angles)}
            form = {"width": width, "interleaved": interleaved}
            (y,) = run(*layer_model("Rotary", inputs, [dtype], shapes=True, **form), threads=2)
            np.testing.assert_array_equal(y, layers.rotary(*inputs.values(), **form), strict=True)
