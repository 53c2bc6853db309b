"""Rounding one matrix, with and without the moments of its input."""

import numpy as np
import pytest

from fuser.formats import Scheme
from fuser.quantize.feedback import calibrated, predicted_errors
from fuser.quantize.moments import Moments
from fuser.quantize.rounding import quantized
from matchers.lazy.expr import Window

N, K = 48, 300
WIDTHS = (2, 3, 4, 5, 6, 8)
INT4 = Scheme.usual(4)
MATRIX = np.random.default_rng(0).standard_normal((N, K), np.float32)


def inputs(rows, seed):
    """A few directions and a few channels hold most of them, as in a transformer."""
    fixed, rng = np.random.default_rng(1), np.random.default_rng(seed)
    mixed = rng.standard_normal((rows, 24)) @ fixed.standard_normal((24, K)) / 3
    return ((mixed + rng.standard_normal((rows, K))) * fixed.lognormal(0, 0.5, K)).astype(np.float32)


SEEN, UNSEEN = inputs(1500, 2), inputs(500, 3)


def moments_of(*batches):
    moments = Moments(K)
    for batch in batches:
        moments.add(batch)
    return moments


def rounded(scheme, moments=None, matrix=MATRIX, half=False, **options):
    given = (lambda window: window.of(matrix)), *matrix.shape, scheme
    return calibrated(*given, moments, half=half, **options) if moments else quantized(*given, half=half)


def error_of(result, matrix=MATRIX):
    return result[0].dequantized(Window(0, 0, len(matrix))) - matrix


def loss(result):
    return np.square(UNSEEN @ error_of(result).T).sum()


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize(("bits", "block"), list(zip(WIDTHS, (32, 64, 128) * 2, strict=True)))
def test_moments_lower_the_loss_on_unseen_rows(bits, block, zero_point):
    scheme = Scheme(bits, block, zero_point)
    plain, fed = rounded(scheme), rounded(scheme, moments_of(SEEN))
    assert loss(fed) < 0.6 * loss(plain)
    assert plain[1] < 2.2 / 2**bits
    for result in (plain, fed):
        weight, error = result
        assert error == pytest.approx(np.linalg.norm(error_of(result)) / np.linalg.norm(MATRIX), 1e-3)
        assert weight.codes.max() < 2**bits
        assert (weight.scale == weight.scale.astype(np.float16)).all()
        assert set(weight.zero.flat) <= (set(range(2**bits)) if zero_point else {2 ** (bits - 1)})


def test_predicted_errors_keep_the_ratios_of_real_ones():
    schemes, moments = [Scheme(bits, 64, bits % 2 == 0) for bits in WIDTHS], moments_of(SEEN)
    predicted = predicted_errors(lambda window: window.of(MATRIX), N, K, schemes, moments)
    ratios = np.divide(predicted, [loss(rounded(scheme, moments)) for scheme in schemes])
    assert ratios / ratios.mean() == pytest.approx(1, 0.1)
