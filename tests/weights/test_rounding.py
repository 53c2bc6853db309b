"""Where the order or the type of the arithmetic changes the result, the original's is kept."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx import TensorProto, numpy_helper

import fuser
from tests.graphs import Graph
from tests.running import run
from tests.targets.builders import weights
from tests.weights.checking import assert_settled, fused, operators
from tests.weights.spellings import K, N, qdq, weight

MAGIC = np.float32(1.5 * 2**23)


def requantized(opset, dtype, scale_type=None, **attributes):
    """Values so near to halfway between two codes that a 16-bit quotient lands on the tie."""
    g = Graph(opset)
    scale = np.array(0.3, scale_type or dtype)
    values = ((g.rng.integers(-100, 100, (K, N)) + 0.5) * float(scale)).astype(dtype)
    codes = g.QuantizeLinear(values, scale, np.int8(0), **attributes)
    matrix = g.DequantizeLinear(codes, np.float32(1))
    return g.case(g.MatMul(g.input(np.eye(K, dtype=np.float32)), matrix), ir_version=11), values, scale


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize(
    ("opset", "attributes", "narrow"), [(21, {}, False), (23, {}, True), (23, {"precision": 1}, False)]
)
def test_quantize_divides_in_the_type_that_its_opset_gives(dtype, opset, attributes, narrow):
    case, values, scale = requantized(opset, dtype, **attributes)
    wide = values.astype(np.float32) / np.float32(scale)
    codes = {False: np.rint(wide), True: np.rint(wide.astype(dtype).astype(np.float32))}
    assert (codes[False] != codes[True]).any()
    result = fuser.fuse(case.model)
    assert result.report.count("fused") == 1
    np.testing.assert_array_equal(run(result.model, case.feeds)[0], codes[narrow])


@pytest.mark.parametrize(("scale_type", "precision"), [(np.float16, 0), (np.float32, TensorProto.FLOAT16)])
def test_a_division_that_would_round_its_operands_is_left(scale_type, precision):
    case, *_ = requantized(23, np.float32, scale_type, precision=precision)
    assert [report.reason.code for report in fuser.explain(case.model).weights] == ["cannot-evaluate"]


@pytest.mark.parametrize("kind", ["plain", "shared", "bias", "addend", "input scales"])
def test_a_float16_product_does_not_overflow_before_alpha(g, target, kind):
    w = weight(g, dtype=np.float16)
    w.scales *= 64
    x = (g.normal(3, K) * 1000).astype(np.float16)
    c = g.normal(3, N, dtype=np.float16) if kind == "addend" else g.normal(N, dtype=np.float16)
    matrix = qdq(g, w)
    if kind == "input scales":
        g.nodes[-1].input[1] = g.input(w.scales.T)
    extra = [c] * (kind in ("bias", "addend"))
    outputs = [
        g.Gemm(g.input(x), matrix, *extra, alpha=0.01, beta=3.0) for _ in range(1 + (kind == "shared"))
    ]
    case, bare = g.case(*outputs), x.astype(np.float64) @ w.values().T
    assert np.abs(bare).max() > 65504
    result = fuser.fuse(case.model, target=target)
    assert result.report.count("fused") == len(outputs)
    expected = 0.01 * bare + 3.0 * sum(extra)
    for y in run(result.model, case.feeds):
        assert y.dtype == np.float16
        np.testing.assert_allclose(y, expected, rtol=2**-10, atol=0.05)


ROUNDINGS = {
    "add, subtract": lambda g, x, w: g.Sub(g.Add(g.MatMul(x, w), MAGIC), MAGIC),
    "one column": lambda g, x, w: g.Sub(g.Add(g.MatMul(x, w), c := MAGIC * np.eye(N, dtype="f")[0]), c),
    "scale between": lambda g, x, w: g.Sub(g.Mul(g.Add(g.MatMul(x, w), MAGIC), np.float32(2)), 2 * MAGIC),
    "with a remainder": lambda g, x, w: g.Add(g.Add(g.MatMul(x, w), MAGIC), 3 - MAGIC),
    "in Gemm": lambda g, x, w: g.Sub(g.Gemm(x, w, np.full(N, MAGIC)), MAGIC),
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_adding_and_taking_away_a_large_number_still_rounds(g, target, name):
    w, x = weight(g), g.normal(3, K)
    case = g.case(ROUNDINGS[name](g, g.input(x), qdq(g, w)))
    result = fuser.fuse(case.model, target=target)
    expected = np.rint(x @ w.values().T) * (1 + (name == "scale between")) + 3 * (name == "with a remainder")
    columns = slice(1 if name == "one column" else N)
    assert result.report.count("fused") == 1
    np.testing.assert_array_equal(run(result.model, case.feeds)[0][:, columns], expected[:, columns])
    assert_settled(result, target=target)


def test_a_bias_that_cancels_an_existing_nodes_own_stays_outside(g):
    model = fuser.fuse(g.case(g.Add(g.MatMul(g.x(3, K), qdq(g)), MAGIC)).model).model
    g.nodes = list(model.graph.node)
    g.constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    result = fuser.fuse(g.case(g.Sub(model.graph.output[0].name, MAGIC)).model)
    assert (result.report.count("kept"), operators(result.model)["Sub"]) == (1, 1)


def test_scaling_down_and_up_again_still_underflows(g):
    w = weight(g)
    w.scales[:] = 1
    tiny = g.Mul(g.MatMul(g.x(3, K), qdq(g, w)), np.float32(2.0**-149))
    result = fused(g.case(g.Mul(tiny, np.float32(2.0**127))))
    assert operators(result.model)["Mul"] == 2


def test_two_ordinary_biases_still_fold(g):
    y = g.MatMul(g.x(3, K), qdq(g, weight(g, n=512)))
    result = fused(g.case(g.Sub(g.Add(y, g.normal(512)), g.normal(512))))
    assert [packed.form.bias for packed in weights(result.model)] == [True]
    assert sum(operators(result.model).values()) == 1
