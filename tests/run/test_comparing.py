import numpy as np
import pytest
from onnx_ir import DataType

from fuser.results.runs import Tolerance
from fuser.run.verify.comparing import choose_tolerance, compare

LIMIT = Tolerance(rtol=1e-2, atol=0.0, accuracy="exact", dtype="float32")
LOWEST = np.finfo(np.float32).min


def floats(want, got, **options):
    return compare("y", np.array(want, np.float32), np.array(got, np.float32), LIMIT, **options)


def test_errors_are_relative_to_the_largest_value():
    found = floats([100, 0], [100, 0.5])
    assert (found.passed, found.largest_error, found.relative_error) == (True, 0.5, 0.005)
    assert not floats([100, 0], [100, 1.5]).passed


def test_top1_is_the_share_of_rows_and_only_for_logits():
    want, got = [[1, 2], [2, 1]], [[1, 2], [1, 2]]
    assert floats(want, got, is_logits=True).top1_agreement == 0.5
    assert floats(want, got).top1_agreement is None


@pytest.mark.parametrize(
    ("want", "got", "passed"),
    [
        ([], [], True),
        (3, 3, True),
        ([0, 0], [0, 0], True),
        ([0, 0], [0, 1e-9], False),
        ([np.nan, 1], [5, 1], True),
        ([np.nan, 1], [np.nan, 2], False),
        ([5, 1], [np.nan, 1], False),
        ([-np.inf, 1], [-np.inf, 1], True),
        ([-np.inf, 1], [np.inf, 1], False),
        ([1, 1], [np.inf, 1], False),
        ([-np.inf, 1], [-np.inf, 2], False),
        ([LOWEST, 1], [LOWEST, 1], True),
        ([LOWEST, 1], [LOWEST, 2], False),
    ],
)
def test_edge_values(want, got, passed):
    assert floats(want, got).passed == passed


@pytest.mark.parametrize(
    ("accuracy", "rtol", "wrong_rows", "passed"),
    [("int8", None, 2, True), ("int8", None, 3, False), ("int8", 0.5, 1, False), ("exact", None, 1, False)],
)
def test_only_the_defaults_for_rounded_activations_spare_a_few_rows(accuracy, rtol, wrong_rows, passed):
    want = np.ones((16, 4), np.float32)
    got = want.copy()
    got[:wrong_rows] = 0
    assert compare("y", want, got, choose_tolerance(DataType.FLOAT, accuracy, rtol, None)).passed == passed


def test_integers_must_be_equal():
    assert (
        compare("ids", np.array([1000, 1]), np.array([1000, 2]), LIMIT).problem == "differs in 1 of 2 values"
    )


def test_sequences_and_maps_are_compared_by_member():
    one = np.ones(2)
    assert compare("y", [one, {"a": 1.0}], [one, {"a": 1.0}], LIMIT).passed
    assert not compare("y", [one, {"a": 1.0}], [one, {"a": 2.0}], LIMIT).passed
    assert not compare("y", [one, one], [one], LIMIT).passed
