"""The cases of the CPU kernels, on the Triton variants in the interpreter."""

import itertools

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

from fuser.formats import BITS, ZERO_POINTS
from tests.kernels import test_products as shared
from tests.kernels.weights import activations, error, random_weight, stock_product, tolerance

VARIANTS = {"triton-gemv": 1, "triton-splitk": 5, "triton-gemm": 13}
every_variant = pytest.mark.parametrize("variant", VARIANTS)


@every_variant
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("bits", "zero_point"), list(itertools.product(BITS, ZERO_POINTS)))
def test_every_form_against_onnxruntime(variant, dtype, bits, zero_point):
    turn = BITS.index(bits) + ZERO_POINTS.index(zero_point) + list(VARIANTS).index(variant)
    weight = random_weight(21, 150, bits, (16, 32, 128)[turn % 3], zero_point, dtype, bias=turn % 2 == 0)
    a = activations(VARIANTS[variant], 150, dtype=dtype)
    actual = weight.prepare(variant)(a)
    assert error(actual, weight.product(a)) < tolerance("exact", dtype)
    if (bits, zero_point) != (8, "float"):  # onnxruntime has no kernel for it
        # Both results are rounded, and each may be off by the tolerance.
        assert error(actual, stock_product(weight, a).astype(np.float64)) < 2 * tolerance("exact", dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [(9, 1, 1, 16), (8, 2, 33, 16), (3, 16, 31, 32), (2, 17, 5, 256), (301, 150, 70, 32), (15, 33, 1700, 64)],
    ids=str,
)
def test_ragged_shapes(shape):
    shared.test_ragged_shapes("triton", "exact", *shape, bits=4)


@pytest.mark.slow
@every_variant
@pytest.mark.parametrize("magnitude", [0, 1e-30, 1e35])
def test_activations_of_any_magnitude(variant, magnitude):
    shared.test_activations_of_any_magnitude(variant, "exact", magnitude)


@pytest.mark.slow
@every_variant
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("dtype", "special"), [("float32", np.nan), ("float16", -np.inf)])
def test_nan_and_inf_reach_their_own_row(variant, dtype, special):
    shared.test_nan_and_inf_reach_their_own_row_as_ieee_has_them(variant, "exact", dtype, special)


@pytest.mark.slow
@every_variant
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_scale_that_is_not_finite_reaches_its_own_column(variant):
    shared.test_a_scale_that_is_not_finite_reaches_its_own_column(variant, "exact", np.inf)


@pytest.mark.parametrize("name", ["mm", "mm2", "vm", "bmm"])
def test_migraphx_models(shared_models, name):
    shared.test_migraphx_models_give_their_expected_values(shared_models, "triton", name)
