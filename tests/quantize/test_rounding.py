"""Rounding one matrix, with and without the moments of its input."""

import numpy as np
import pytest

from fuser.formats import Scheme
from fuser.kernels.tiled import EVEN_CODE_NORM, code_norm
from fuser.quantize.feedback import calibrated, predicted_errors
from fuser.quantize.moments import Moments
from fuser.quantize.rounding import quantized
from matchers.lazy.expr import Window

N, K = 32, 300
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
    options["half"] = half
    return calibrated(*given, moments, **options) if moments else quantized(*given, **options)


MOMENTS = moments_of(SEEN)


def error_of(result, matrix=MATRIX):
    return result[0].dequantized(Window(0, 0, len(matrix))) - matrix


def loss(result):
    return np.square(UNSEEN @ error_of(result).T).sum()


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize(("bits", "block"), list(zip(WIDTHS, (32, 64, 128) * 2, strict=True)))
def test_moments_lower_the_loss_on_unseen_rows(bits, block, zero_point):
    scheme = Scheme(bits, block, zero_point)
    plain, fed = rounded(scheme), rounded(scheme, MOMENTS)
    assert loss(fed) < 0.6 * loss(plain)
    assert plain[1] < 2.2 / 2**bits
    for result in (plain, fed):
        weight, error = result
        assert error == pytest.approx(np.linalg.norm(error_of(result)) / np.linalg.norm(MATRIX), 1e-3)
        assert weight.codes.max() < 2**bits
        assert (weight.scale == weight.scale.astype(np.float16)).all()
        assert set(weight.zero.flat) <= (set(range(2**bits)) if zero_point else {2 ** (bits - 1)})


def test_predicted_errors_keep_the_ratios_of_real_ones():
    schemes, moments = [Scheme(bits, 64, bits % 2 == 0) for bits in WIDTHS], MOMENTS
    predicted = predicted_errors(lambda window: window.of(MATRIX), N, K, schemes, moments)
    ratios = np.divide(predicted, [loss(rounded(scheme, moments)) for scheme in schemes])
    assert ratios / ratios.mean() == pytest.approx(1, 0.1)


def test_the_factor_is_that_of_the_moments_with_a_larger_diagonal():
    rows = SEEN / np.linalg.norm(SEEN, axis=1, keepdims=True)
    factor = moments_of(rows[:700], rows[700:]).factor()
    lower, rows = np.tril(factor.feedback), rows[:, factor.order]
    product, sums = lower.T * factor.pivots[factor.order] @ lower, rows.T @ rows * (K / len(rows))
    kept = product[0, 1] / sums[0, 1]
    assert 0.99 < kept <= 1
    added = product - kept * sums
    assert added.diagonal().min() > 0
    assert np.abs(added - np.diag(added.diagonal())).max() < 1e-4


@pytest.mark.parametrize("rows", [0, 3, 100])
def test_few_rows_do_no_harm(rows):
    assert loss(rounded(INT4, moments_of(SEEN[:rows]))) <= loss(rounded(INT4))
    # These share nothing with the rows that come later.
    noise = np.random.default_rng(4).standard_normal((rows, K))
    assert loss(rounded(INT4, moments_of(noise))) < 1.05 * loss(rounded(INT4))


@pytest.mark.parametrize("value", [0, 1e4, 1e37, np.inf, np.nan])
def test_a_few_odd_rows_do_not_drown_the_others(value):
    seen = SEEN.copy()
    seen[::256] = 0
    seen[::256, 7] = value
    assert loss(rounded(INT4, moments_of(seen))) < 1.15 * loss(rounded(INT4, MOMENTS))


@pytest.mark.parametrize("seen", [SEEN * 1e-25, SEEN * 1e30, (SEEN * 1000).astype(np.float16)])
def test_the_size_of_the_inputs_does_not_matter(seen):
    assert loss(rounded(INT4, moments_of(seen))) == pytest.approx(loss(rounded(INT4, MOMENTS)), 0.05)


@pytest.mark.parametrize("seen", [SEEN * (np.arange(K) % 3 == 0), np.ones((2000, K))])
def test_what_the_samples_never_show_is_still_rounded_closely(seen):
    assert rounded(INT4, moments_of(seen))[1] < 1.5 * rounded(INT4)[1]


@pytest.mark.parametrize(("size", "half"), [(1e-30, False), (1e30, False), (1e-5, True), (1e4, True)])
def test_weights_of_any_size(size, half):
    matrix = MATRIX * np.float32(size)
    matrix[0], matrix[1, :64] = 0, 0
    result = rounded(INT4, MOMENTS, matrix, half)
    assert result[1] < 0.12
    assert not error_of(result, matrix)[0].any()
    assert not half or (result[0].scale == result[0].scale.astype(np.float16)).all()


def test_a_weight_that_is_not_finite_is_refused():
    assert rounded(INT4, MOMENTS, np.where(MATRIX > 3, np.inf, MATRIX)) is None


def test_a_plain_share_trades_the_error_of_the_product_for_that_of_the_rows():
    alone, shared = rounded(INT4, MOMENTS), rounded(INT4, MOMENTS, plain_share=0.9)
    assert shared[1] < alone[1]
    assert loss(alone) < loss(shared)


def test_codes_keep_the_norm_that_long_sums_need():
    weight, _ = rounded(Scheme(8, 64, False), MOMENTS, norm=EVEN_CODE_NORM)
    assert 0.95 * EVEN_CODE_NORM < code_norm(weight.codes) < EVEN_CODE_NORM + 4


def test_slabs_of_rows_give_the_same_weight(monkeypatch):
    whole = rounded(INT4, MOMENTS)
    monkeypatch.setattr("fuser.quantize.feedback._SLAB_ROWS", 12)
    # A product of another shape may round differently, and change the rest of a row.
    assert np.isclose(error_of(rounded(INT4, MOMENTS)), error_of(whole)).all(axis=1).mean() > 0.8


def drifted(x):
    """As an earlier matrix's errors would move them."""
    return x + x @ np.random.default_rng(4).standard_normal((K, K), np.float32) / 200


def corrected(rows, exact):
    moments, matrix = Moments(K), MATRIX.copy()
    moments.add(rows, exact)
    moments.correct(matrix)
    return matrix


def test_a_factor_solves_what_it_factors():
    factor = MOMENTS.factor()
    lower, back = np.tril(factor.feedback), np.argsort(factor.order)
    matrix = ((lower.T * factor.pivots[factor.order]) @ lower)[back][:, back]
    assert np.allclose(matrix @ factor.solve(MATRIX.T), MATRIX.T, atol=1e-3)


def test_a_correction_undoes_much_of_a_drift_on_unseen_rows():
    before, after = (
        np.linalg.norm(drifted(UNSEEN) @ matrix.T - UNSEEN @ MATRIX.T)
        for matrix in (MATRIX, corrected(drifted(SEEN), SEEN))
    )
    assert after < 0.7 * before


@pytest.mark.parametrize("stray", [np.nan, np.inf, 1e30, 1e3])
def test_a_row_that_went_another_way_moves_no_matrix(stray):
    rows = drifted(SEEN)
    clean, exact = SEEN.copy(), SEEN.copy()
    clean[7], exact[7, 3] = rows[7], stray
    assert np.array_equal(corrected(rows, exact), corrected(rows, clean))
