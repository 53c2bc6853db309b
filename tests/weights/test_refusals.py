"""Look-alikes keep their results, and each weight that is left has the right reason."""

import numpy as np
import onnx
import pytest
from ml_dtypes import float8_e4m3fn

import fuser
from tests.weights.checking import fused, left, operators, outcomes, preserved
from tests.weights.spellings import K, N, blocked, folded, pack, product, qdq, sub_mul, weight


def overridable(g, ir_version=10):
    w = weight(g)
    scales = g.constant(w.scales.T, g.declare(np.float32, w.scales.T.shape))
    codes = g.constant(w.codes.T, g.declare(np.uint8, w.codes.T.shape))
    matrix = g.DequantizeLinear(codes, scales, axis=0, block_size=32)
    return g.case(g.MatMul(g.x(3, K), matrix), ir_version=ir_version)


def test_an_initializer_that_is_an_input_is_no_constant(g):
    assert "--freeze-initializers" in left(overridable(g), "overridable").advice


def test_freezing_makes_it_one(g):
    case = overridable(g)
    model = fused(case, freeze_initializers=True).model
    assert [value.name for value in model.graph.input] == list(case.feeds)


def test_before_ir_4_every_initializer_is_an_input_and_a_constant(g):
    fused(overridable(g, ir_version=3))


@pytest.mark.parametrize("op", ["Relu", "Tanh", "Abs", "Softmax"])
def test_a_non_linear_step(g, op):
    step = g.node(op, qdq(g))
    assert left(g.case(g.MatMul(g.x(3, K), g.Identity(step))), "non-linear").node == step


def test_codes_stored_as_floats_are_reported_when_left(g):
    w = weight(g)
    left(product(g, g.Tanh(sub_mul(g, w.codes.astype(np.float16), w))), "non-linear")


def test_a_weight_times_itself(g):
    matrix = qdq(g)
    left(g.case(g.MatMul(g.x(3, K), g.Mul(matrix, matrix))), "non-linear", "irregular-scales")


def test_a_division_by_the_weight(g):
    w = weight(g)
    left(product(g, g.Div(w.spread(w.scales), g.cast(w.codes + 1, np.float32))), "non-linear")


@pytest.mark.parametrize("low_rank", [False, True])
def test_a_float_delta(g, low_rank):
    delta = g.MatMul(g.normal(K, 2), g.normal(2, N)) if low_rank else g.normal(K, N)
    step = g.Add(qdq(g), delta)
    assert left(g.case(g.MatMul(g.x(3, K), step)), "float-delta").node == step


def test_a_codebook(g):
    w = weight(g)
    levels = g.Gather(np.sort(g.normal(16)), g.cast(w.codes, np.int64))
    assert left(product(g, g.Mul(levels, w.spread(w.scales))), "codebook").node == levels


def test_float8_codes(g):
    matrix = g.DequantizeLinear(g.normal(N, K).astype(float8_e4m3fn), weight(g).scales[:, 0], axis=0)
    left(product(g, matrix), "float-codes")


def test_scales_grouped_along_n(g):
    left(g.case(g.MatMul(g.x(3, K), qdq(g, weight(g, n=K), axis=1))), "scales-along-n")


@pytest.mark.parametrize("place", [(0, 0), (N - 1, K - 1), (7, 40)], ids=str)
def test_one_stray_scale(g, place):
    w = weight(g)
    scales = w.spread(w.scales)
    scales[place] *= 3
    w.codes[place], w.zeros[:] = 15, 2
    left(product(g, folded(g, w.codes, w, scales)), "irregular-scales")


def test_one_stray_scale_far_into_a_large_weight(g):
    w = weight(g, n=1500, k=512)
    scales = w.spread(w.scales)
    scales[1234, 300] *= 3
    w.codes[1234, 300], w.zeros[:] = 15, 2
    left(product(g, folded(g, w.codes, w, scales), 512), "irregular-scales")


def test_blocks_too_small_for_any_kernel(g):
    left(g.case(g.MatMul(g.x(3, K), qdq(g, weight(g, block=2)))), "irregular-scales", "target")


@pytest.mark.parametrize(
    ("code", "outcome"),
    [(16, "fused"), (-1, "fused"), (200, "fused"), (1000, "too-wide"), (2.37, None)],
)
def test_one_stray_code(g, target, code, outcome):
    # With a fraction among them, floats are a float weight, which is not listed.
    w = weight(g)
    codes = w.codes.astype(np.float16 if code % 1 else np.int16)
    codes[N - 1, K - 3 :] = 0, 15, code
    assert outcomes(product(g, sub_mul(g, codes, w)), target=target) == ([outcome] if outcome else [])


def test_unsigned_subtraction_wraps_around(g, target):
    w = weight(g)
    wrapped = g.cast(g.Sub(w.codes, w.spread(w.zeros)), np.float32)
    fused(product(g, g.Mul(wrapped, w.spread(w.scales))), target=target)


def test_a_narrowing_cast_wraps_around(g, target):
    w = weight(g, bits=8)
    narrowed = g.cast(g.Sub(g.cast(w.codes, np.int32), w.spread(w.zeros).astype(np.int32)), np.int8)
    fused(product(g, g.Mul(g.cast(narrowed, np.float32), w.spread(w.scales))), target=target)


def test_a_cast_to_integers_truncates(g):
    truncated = g.cast(g.Mul(qdq(g), np.float32(9)), np.int32)
    fused(g.case(g.MatMul(g.x(3, K), g.cast(truncated, np.float32))))


def test_codes_wider_than_8_bits(g):
    codes = g.rng.integers(-2000, 2000, (N, K)).astype(np.int16)
    left(product(g, g.DequantizeLinear(codes, np.float32(0.001))), "too-wide")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_scale_that_is_not_finite(g, value):
    w = weight(g)
    w.scales[3, 1] = value
    left(product(g, blocked(g, w.codes, w)), "not-finite")


def test_a_weight_on_the_left_of_activations_of_unknown_rank(g):
    left(g.case(g.MatMul(qdq(g, axis=1), g.input(g.normal(2, K, 3), None))), "unknown-rank")


def test_a_spatial_convolution(g):
    conv = g.Conv(g.x(1, 16, 4, 4), g.Reshape(qdq(g, axis=1), [N, 16, 2, 2]))
    assert left(g.case(conv), "unsupported-consumer").node == conv


def test_a_dequantized_weight_that_nothing_multiplies(g):
    add = g.Add(g.x(K, N), qdq(g))
    assert left(g.case(add), "unsupported-consumer").node == add


def test_a_float64_product(g):
    w = weight(g, dtype=np.float64)
    left(product(g, sub_mul(g, w.codes, w), dtype=np.float64), "unsupported-type")


def test_an_integer_product_keeps_its_results(g):
    y = g.MatMul(g.input(g.rng.integers(0, 9, (3, K), np.int32)), g.cast(weight(g).codes.T, np.int32))
    assert not preserved(g.case(g.cast(y, np.float32))).report.count("fused")


def test_an_operator_that_cannot_be_evaluated(g):
    w = weight(g)
    scales = g.Gelu(w.scales, domain="com.microsoft")
    case = product(g, g.DequantizeLinear(w.codes, scales, w.zeros, axis=1, block_size=32))
    assert left(case, "cannot-evaluate").node == scales


def test_a_random_scale_is_no_constant(g):
    scales = g.RandomUniform(shape=[N], seed=1.0)
    case = product(g, g.DequantizeLinear(weight(g).codes, scales, axis=0))
    assert operators(fuser.fuse(case.model).model)["RandomUniform"] == 1


def test_input_codes_in_another_layout(g):
    w = weight(g)
    data = g.input(pack(w.codes.reshape(N, 2, -1).transpose(0, 2, 1), 4, np.uint8))
    halves = g.BitwiseAnd(data, np.uint8(15)), g.BitShift(data, np.uint8(4), direction="RIGHT")
    left(product(g, blocked(g, g.Concat(*halves, axis=1), w)), "input-layout", skip="shapes")


def test_a_form_that_the_target_lacks(g):
    case = g.case(g.Gather(qdq(g, axis=1), g.input(np.arange(3))))
    assert "migraphx" in left(case, "target", target="migraphx").message.lower()


def test_algebra_that_float32_does_not_obey(g):
    # The two steps cancel on paper, but round each weight to a multiple of 1/16.
    rounded = g.Sub(g.Add(qdq(g), np.float32(1e6)), np.float32(1e6))
    left(g.case(g.MatMul(g.x(3, K), rounded)), "proof-failed")


def test_a_bare_float_weight_is_no_chain(g):
    assert preserved(g.case(g.MatMul(g.x(3, K), g.normal(K, N)))).report.weights == ()


def test_dequantized_activations_are_no_weight(g):
    x = g.DequantizeLinear(g.QuantizeLinear(g.x(3, K), np.float32(0.1)), np.float32(0.1))
    assert preserved(g.case(g.MatMul(x, g.normal(K, N)))).report.weights == ()


def assert_too_large(case):
    """These models cannot be run, and must not be evaluated either."""
    result = fuser.fuse(case.model)
    assert [weight.reason.code for weight in result.report.weights] == ["too-large"]
    assert operators(result.model) == operators(case.model)


@pytest.mark.parametrize("grow", ["Expand", "Tile"])
def test_codes_that_expand_to_terabytes(g, grow):
    codes = g.node(grow, np.ones((1, 1), np.uint8), [2**21, 2**21])
    matrix = g.DequantizeLinear(codes, np.float32(0.5))
    g.declare(np.float32, [1, 2**21], "x")
    assert_too_large(g.case(g.MatMul("x", matrix)))


@pytest.mark.parametrize("source", ["ConstantOfShape", "Range", "Pad"])
def test_a_scale_reduced_from_terabytes(g, source):
    zero, one, many = np.float32(0), np.float32(1), 2**42
    operands = {
        "ConstantOfShape": [[many]],
        "Range": [zero, np.float32(many), one],
        "Pad": [[one], [0, many]],
    }
    scale = g.ReduceMax(g.node(source, *operands[source]), keepdims=0)
    assert_too_large(product(g, g.DequantizeLinear(weight(g).codes, scale)))


def test_a_scale_from_an_endless_loop(g):
    body = g.body()
    body.declare(np.int64, [])
    graph = body.graph(body.Identity(body.declare(bool, [])), body.Identity(body.declare(np.float32, [])))
    case = product(g, g.DequantizeLinear(weight(g).codes, g.Loop("", True, np.float32(0.5), body=graph)))
    result = fuser.fuse(case.model)
    (report,) = result.report.weights
    assert report.reason.code in ("too-large", "cannot-evaluate")
    assert operators(result.model) == operators(case.model)


def test_strict_writes_nothing_when_a_weight_is_left(g, tmp_path):
    x = g.x(3, K)
    case = g.case(g.MatMul(x, qdq(g)), g.MatMul(x, g.Relu(qdq(g))))
    with pytest.raises(fuser.CheckError) as raised:
        fuser.fuse(case.model, tmp_path / "out.onnx", strict=True)
    assert [weight.status for weight in raised.value.report.weights] == ["fused", "left"]
    assert not list(tmp_path.iterdir())
    fuser.fuse(case.model, tmp_path / "out.onnx")
    assert operators(onnx.load(tmp_path / "out.onnx"))["MatMulNBits"] == 1


def test_a_weight_that_only_leaves_as_an_output(g):
    matrix = qdq(g)
    reason = left(g.case(matrix, g.Relu(g.x(3))), "unsupported-consumer")
    assert (reason.node, reason.message) == (matrix, "the dequantized weight is an output of its graph")
