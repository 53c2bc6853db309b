"""The notes and the advice say what is so."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fuser
from tests.weights.checking import left
from tests.weights.spellings import K, N, qdq, weight


def notes(case, word, **options):
    return [note for note in fuser.explain(case.model, **options).notes if word in note]


@pytest.mark.parametrize("columns", [(), (N,)], ids=["per tensor", "per column"])
def test_an_8_bit_weight_that_gets_slower_has_a_note(g, columns):
    codes = g.rng.integers(0, 256, (K, N), np.uint8)
    matrix = g.DequantizeLinear(codes, np.full(columns, 0.1, np.float32), np.full(columns, 99, np.uint8))
    case = g.case(g.MatMul(g.x(3, K), matrix))
    (note,) = notes(case, "will be slower")
    assert "--accuracy int8" in note
    assert not notes(case, "will be slower", accuracy="int8")


def test_a_chain_that_is_dequantized_on_every_run_gets_no_such_note(g):
    assert not notes(g.case(g.Gemm(g.x(3, K), qdq(g, axis=1), transB=1)), "will be slower")


@pytest.mark.parametrize(
    ("target", "residual", "warned"),
    [
        ("onnxruntime", True, True),
        ("fuser", True, True),
        ("onnxruntime", False, False),
        ("cuda", True, False),
    ],
)
def test_bfloat16_arithmetic_that_remains_has_a_note(g, target, residual, warned):
    x = g.x(3, K, dtype=bfloat16)
    y = g.MatMul(x, qdq(g, weight(g, n=K, dtype=bfloat16)))
    case = g.case(g.Add(y, x) if residual else y)
    assert len(notes(case, "bfloat16 (Add)", target=target)) == warned


def test_a_reader_of_floats_is_not_told_to_dequantize(g):
    kernel = g.DequantizeLinear(g.rng.integers(0, 256, (8, 4, 3, 3), np.uint8), np.float32(0.1))
    reason = left(g.case(g.Conv(g.x(1, 4, 5, 5), kernel)), "unsupported-consumer")
    assert "Dequantize" not in reason.advice
