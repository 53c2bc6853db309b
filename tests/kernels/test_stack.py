"""TiledStackMatMul, against its definition in numpy."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import fuser
from fuser.kernels.layers import stack_matmul
from tests.kernels.layers import stack_model
from tests.kernels.weights import activations, error, needs_native, random_weight, tolerance
from tests.running import run, session

pytestmark = needs_native


def indices(count, *shape):
    return np.array(np.random.default_rng(3).integers(-count, count, shape))


@pytest.mark.parametrize(
    ("count", "n", "k", "shape", "chosen"),
    [
        (4, 32, 64, (5, 1), (5,)),
        (7, 21, 70, (9, 1, 1), (9, 3)),
        (5, 1, 33, (2, 1, 4), (3,)),
        (3, 5, 16, (30,), ()),
        (40, 72, 512, (40, 2), (40,)),  # many small products, side by side
        (3, 250, 512, (60, 1, 1), (60, 2)),  # large ones, in turn
        (2, 9, 16, (2500, 1), (2500,)),  # more rows for one matrix than are copied together
    ],
)
@pytest.mark.parametrize(
    ("accuracy", "dtype", "bits", "zero_point"),
    [("exact", "float32", 4, "none"), ("int16", "float16", 8, "float"), ("int8", "float32", 2, "packed")],
)
def test_it_multiplies_by_the_picked_matrices(count, n, k, shape, chosen, accuracy, dtype, bits, zero_point):
    weight = random_weight(count * n, k, bits, 32, zero_point)
    a, ids = activations(*shape, k, dtype=dtype), indices(count, *chosen)
    case = stack_model(weight, count, a, ids, accuracy=accuracy)
    (y,) = run(*case, threads=2)
    assert y.dtype == dtype
    assert error(y, stack_matmul(a.astype(np.float32), weight.dense(), ids, matrices=count)) < tolerance(
        accuracy, dtype
    )
    np.testing.assert_array_equal(run(*case, threads=1)[0], y)


@pytest.mark.parametrize(("shape", "chosen"), [((0, 1), (0,)), ((3, 0), (3,)), ((1, 2), (4, 0))])
def test_no_rows(shape, chosen):
    weight, a, ids = random_weight(40, 32), activations(*shape, 32), indices(2, *chosen)
    (y,) = run(*stack_model(weight, 2, a, ids))
    assert y.shape == stack_matmul(a, weight.dense(), ids, matrices=2).shape


def test_a_matrix_that_is_not_picked_and_a_row_of_another_have_no_effect():
    weight, a = random_weight(3 * 20, 64), activations(2, 1, 64)
    (clean,) = run(*stack_model(weight, 3, a, np.array([1, 1])))
    weight.scales[:20] = weight.scales[40:] = a[0] = np.nan
    (y,) = run(*stack_model(weight, 3, a, np.array([1, 1])))
    assert np.isnan(y[0]).all()
    assert error(y[1], clean[1]) < tolerance("exact")


def test_concurrent_runs():
    weight = random_weight(8 * 72, 512)
    cases = [
        stack_model(weight, 8, activations(m, 1, 1, 512, seed=seed), indices(8, m, 2), accuracy="int8")
        for seed, m in enumerate((1, 5, 200, 2) * 8)
    ]
    runner = session(cases[0][0], threads=2)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda case: runner.run(None, case[1]), cases))
    for (_, feed), actual in zip(cases, results, strict=True):
        np.testing.assert_array_equal(actual, runner.run(None, feed))


def test_onnxruntime_infers_the_shape():
    model, _ = stack_model(
        random_weight(40, 32), 2, activations(3, 1, 5, 32), indices(2, 4, 1, 2), shapes=True
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "tokens"
    assert session(model).get_outputs()[0].shape == [4, "tokens", 2, 5, 20]


def test_a_stored_model_of_version_1_runs_unfuses_and_retargets():
    """`fuse --target fuser` wrote it, and onnxruntime gave `y` for its original. Never write them again."""
    path = Path(__file__).parent / "data" / "stack_v1.onnx"
    stored, arrays = onnx.load(path), dict(np.load(path.with_suffix(".npz")))
    expected = arrays.pop("y")
    assert [node.op_type for node in stored.graph.node] == ["TiledStackMatMul"] * 2
    for model in (stored, fuser.unfuse(stored).model, fuser.fuse(stored, target="onnxruntime").model):
        assert error(run(model, arrays)[0], expected) < tolerance("exact")
