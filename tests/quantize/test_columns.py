"""`--quantize int8 --accuracy int8` on onnxruntime: integer products of mixed rows, and the ways back."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import fuser
from fuser.quantize.columns import in_columns, mixed
from matchers.lazy.expr import Window
from tests.running import run
from tests.weights.checking import operators

K, N = 144, 128
FAST = {"quantize": "int8", "accuracy": "int8"}
INTEGER = "MatMulIntegerToFloat"


def errors(got, want):
    """Of each row."""
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def rows(g):
    return g.input(g.normal(2, 5, K), ["batch", "tokens", K])


def layer(g):
    """Two products of one activation, of which one has a bias and feeds a third."""
    x = rows(g)
    inner = g.Relu(g.Add(g.MatMul(x, g.normal(K, N)), g.normal(N)))
    return g.case(g.MatMul(inner, g.normal(N, K)), g.MatMul(x, g.normal(K, N)))


CONSUMERS = {
    "vector": lambda g: g.MatMul(g.x(K), g.normal(K, N)),
    "one row": lambda g: g.MatMul(g.x(1, 1, K), g.normal(K, N)),
    "on the left": lambda g: g.MatMul(g.normal(N, K), g.x(K, 5)),
    "gemm": lambda g: g.Gemm(g.x(3, K), g.normal(N, K), g.normal(N), alpha=-0.5, transB=1),
    "conv": lambda g: g.Conv(g.x(2, K, 5), g.normal(N, K, 1), g.normal(N)),
}


@pytest.mark.parametrize("name", CONSUMERS)
def test_every_consumer(g, name):
    case = g.case(CONSUMERS[name](g))
    model = fuser.fuse(case.model, **FAST).model
    assert operators(model)[INTEGER] == 1
    (got,), (want,) = run(model, case.feeds, optimize=True), run(case.model, case.feeds)
    assert errors(got.ravel(), want.ravel()) < 0.016


@pytest.mark.slow
def test_the_check_and_the_report(g):
    case = layer(g)
    result = fuser.fuse(case.model, check=True, inputs=case.feeds, **FAST)
    report, found = result.report, operators(result.model)
    assert (found[INTEGER], found["QuantizeLinear"], found["MatMul"]) == (3, 2, 2)
    assert result.verification.passed and result.verification.outputs_at_exact
    assert [(x.status, x.proof, x.warnings) for x in report.weights] == [("fused", "bit-exact", ())] * 3
    assert all(INTEGER in x.moves[-1] and x.error < 0.011 for x in report.weights)
    assert not report.matrices and not report.storage.in_operators
    assert all("--accuracy" not in each.options for each in report.suggestions)


def test_a_row_depends_on_no_other_and_bears_an_outlier(g):
    case = g.case(g.MatMul(rows(g), g.normal(K, N)))
    model, ((name, x),) = fuser.fuse(case.model, **FAST).model, case.feeds.items()
    x[0, 0] *= 1e20
    x[0, 1] *= 1e-20
    x[0, 2, 7] = 12
    x[1, 0], x[1, 1], x[1, 2] = 0, np.nan, np.inf
    (got,), (want,) = run(model, {name: x}, optimize=True), run(case.model, {name: x[:1]})
    assert errors(got[:1], want.astype(np.float64)).max() < 0.018
    assert not got[1, 0].any()
    np.testing.assert_array_equal(got[:1], run(model, {name: x[:1]}, optimize=True)[0])


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_no_rows(g, shape):
    case = layer(g)
    feeds = {name: np.zeros((*shape, K), np.float32) for name in case.feeds}
    results = run(fuser.fuse(case.model, **FAST).model, feeds, optimize=True)
    assert [each.shape for each in results] == [(*shape, K), (*shape, N)]


def test_the_largest_codes_do_not_saturate(g):
    """Without VNNI, two products of 255 and 127 would."""
    case = g.case(g.MatMul(g.input(np.ones((8, K), np.float32)), np.ones((K, N), np.float32)))
    (got,) = run(fuser.fuse(case.model, skip="recover", **FAST).model, case.feeds, optimize=True)
    np.testing.assert_allclose(got, K, rtol=0.01)


def test_rounding_bounds_every_pair(g):
    matrix = g.normal(N, K) ** 3
    matrix[0], matrix[1] = 0, 1
    weight, error = in_columns(lambda window: window.of(matrix), N, K)
    codes = weight.codes.astype(int) - 128
    assert np.abs(codes[:, ::2] + codes[:, 1::2]).max() <= 128
    back = mixed(weight.dequantized)(Window(0, 0, N))
    assert errors(back.ravel(), matrix.ravel()) == pytest.approx(error, rel=1e-3)
    assert error < 0.012
    matrix[2, 3] = np.inf
    assert in_columns(lambda window: window.of(matrix), N, K) is None


@pytest.mark.parametrize("options", [{}, FAST])
def test_fusing_again_keeps_the_results(g, options):
    case = layer(g)
    once = fuser.fuse(case.model, **FAST).model
    result = fuser.fuse(once, **options)
    twice = result.model
    assert not result.report.matrices and not result.report.notes
    assert operators(twice) == operators(once)
    np.testing.assert_equal(run(twice, case.feeds), run(once, case.feeds))


@pytest.mark.parametrize(
    "convert",
    [
        fuser.unfuse,
        lambda model: fuser.fuse(model, accuracy="exact"),
        lambda model: fuser.fuse(model, target="webgpu"),
        lambda model: fuser.fuse(model, target="fuser", accuracy="int8"),
    ],
)
def test_the_ways_back(g, native, convert):
    case = layer(g)
    model = convert(fuser.fuse(case.model, **FAST).model).model
    assert operators(model).keys().isdisjoint([INTEGER, "QuantizeLinear", "ReduceMax"])
    for got, want in zip(run(model, case.feeds), run(case.model, case.feeds), strict=True):
        assert errors(got, want).max() < 0.03


def test_weights_that_could_saturate_go_back_to_blocks(g):
    case = g.case(g.MatMul(rows(g), g.normal(K, N)))
    model = fuser.fuse(case.model, **FAST).model
    codes = next(each for each in model.graph.initializer if each.data_type == onnx.TensorProto.INT8)
    codes.CopyFrom(numpy_helper.from_array(np.clip(numpy_helper.to_array(codes), 65, 127), codes.name))
    found = operators(fuser.fuse(model).model)
    assert (found["MatMulNBits"], found[INTEGER]) == (1, 0)


def test_another_rounding_of_rows_is_not_taken_for_ours(g):
    model = fuser.fuse(g.case(g.MatMul(rows(g), g.normal(K, N))).model, **FAST).model
    next(node for node in model.graph.node if node.op_type == "ReduceMin").op_type = "ReduceMean"
    assert operators(fuser.unfuse(model).model) == operators(model)


def with_cache(g):
    past = g.input(g.normal(2, 3, N), ["batch", "past", N])
    return g.Concat(past, g.MatMul(rows(g), g.normal(K, N)), axis=1)


IN_BLOCKS = {
    "a decoder": (with_cache, {}),
    "narrow": (lambda g: g.MatMul(rows(g), g.normal(K, 64)), {}),
    "ragged": (lambda g: g.MatMul(g.x(3, K + 8), g.normal(K + 8, N)), {}),
    "unknown rank": (lambda g: g.MatMul(g.input(g.normal(3, K), None), g.normal(K, N)), {}),
    "exact": (lambda g: g.MatMul(rows(g), g.normal(K, N)), {"accuracy": None}),
    "another runtime": (lambda g: g.MatMul(rows(g), g.normal(K, N)), {"target": "webgpu"}),
}


@pytest.mark.parametrize("name", IN_BLOCKS)
def test_what_stays_in_blocks(g, name):
    build, options = IN_BLOCKS[name]
    found = operators(fuser.fuse(g.case(build(g)).model, **FAST | options).model)
    assert (found["MatMulNBits"], found["MatMul"], found[INTEGER]) == (1, 0, 0)
