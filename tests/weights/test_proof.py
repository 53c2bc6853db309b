"""The proof stands between a fault in packing and the user's model."""

import numpy as np
import pytest

from fuser.weights.fitting import recipes
from tests.weights.checking import fused, left
from tests.weights.spellings import product, qdq, weight


def swapped_nibbles(b):
    return b >> 4 | b << 4


def one_wrong_code(b):
    b = b.copy()
    b[-1, -1, -1] ^= 0x10
    return b


@pytest.mark.parametrize("fault", [swapped_nibbles, one_wrong_code, lambda b: b[::-1]])
def test_wrongly_packed_codes_are_not_written(g, target, monkeypatch, fault):
    honest = recipes._codes
    monkeypatch.setattr(recipes, "_codes", lambda *args: fault(honest(*args)))
    left(product(g, qdq(g, axis=1)), "proof-failed", target=target)


@pytest.mark.parametrize(("error", "proof"), [(0, "bit-exact"), (2**-22, "rounding"), (2**-19, None)])
def test_the_verdict_follows_the_error(g, monkeypatch, error, proof):
    honest = recipes._parameters

    def skewed(*args):
        scales, zero_points = honest(*args)
        return scales * np.float32(1 + error), zero_points

    monkeypatch.setattr(recipes, "_parameters", skewed)
    case = product(g, qdq(g, axis=1))
    if proof is None:
        left(case, "proof-failed")
    else:
        assert fused(case).report.weights[0].proof == proof


def test_a_weight_that_overflows_float16_is_left(g):
    w = weight(g, dtype=np.float16)
    w.scales[0, 0], w.codes[0, 0], w.zeros[0, 0] = 60_000, 15, 0
    left(product(g, qdq(g, w, axis=1), dtype=np.float16), "proof-failed")
