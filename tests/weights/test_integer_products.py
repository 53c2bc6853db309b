"""Dynamic and static int8 models, whose products `--accuracy` opens on our kernels."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import fuser
from tests.running import assert_close, native_library, run

K, N = 64, 32
MS = {"domain": "com.microsoft"}
f32, u8, s8 = np.float32, np.uint8, np.int8
STEP, MIDDLE = f32(0.0371), u8(121)
WIDE = f32(0.0713), u8(130)
BERT = Path(__file__).parents[2] / "onnx_models/layers/optimum_bert.onnx"


class Weight:
    """Its codes have seven bits, on which no kernel of onnxruntime saturates."""

    def __init__(self, g, dtype=s8, each=False, n=N):
        shape, middle = (n,) * each, 128 * (dtype is u8)
        self.codes = (g.rng.integers(-60, 61, (K, n)) + middle).astype(dtype)
        self.zero = np.asarray(g.rng.integers(-3, 4, shape) + middle).astype(dtype)
        self.scale = np.asarray(g.rng.uniform(3e-3, 5e-3, shape), f32)
        self.floats = (self.codes.astype(f32) - self.zero) * self.scale
        self.bias = g.rng.integers(-5000, 5000, n).astype(np.int32)
        self.float_bias = self.bias.astype(f32) * STEP * self.scale


def paired(g, x, step=STEP, zero=MIDDLE):
    return g.DequantizeLinear(g.QuantizeLinear(x, step, zero), step, zero)


def dynamic(g, x, w):
    codes, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
    sums = g.cast(g.MatMulInteger(codes, w.codes, zero, w.zero), f32)
    return g.Add(g.Mul(sums, g.Mul(scale, w.scale)), w.float_bias)


def scale_by_scale(g, x, w):
    codes, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
    sums = g.cast(g.MatMulInteger(g.Reshape(codes, [-1, K]), w.codes, zero, w.zero), f32)
    return g.Add(g.Mul(g.Mul(w.scale, sums), scale), w.float_bias)


def static_with_integer_bias(g, x, w):
    sums = g.MatMulInteger(g.QuantizeLinear(x, STEP, MIDDLE), w.codes, MIDDLE, w.zero)
    return g.Mul(g.cast(g.Add(sums, w.bias), f32), STEP * w.scale)


def one_node(g, x, w):
    return g.DynamicQuantizeMatMul(x, w.codes, w.scale, w.zero, w.float_bias, **MS)


def to_float(g, x, w):
    codes, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
    return g.MatMulIntegerToFloat(codes, w.codes, scale, w.scale, zero, w.zero, w.float_bias, **MS)


def qlinear(g, x, w):
    y = g.QLinearMatMul(g.QuantizeLinear(x, STEP, MIDDLE), STEP, MIDDLE, w.codes, w.scale, w.zero, *WIDE)
    return g.Add(g.DequantizeLinear(y, *WIDE), w.float_bias)


def qgemm(g, x, w):
    a = g.QuantizeLinear(g.Transpose(x), STEP, MIDDLE), STEP, MIDDLE
    y = g.QGemm(*a, w.codes.T, w.scale, w.zero, w.bias, *WIDE, transA=1, transB=1, alpha=2.0, **MS)
    return g.Mul(g.DequantizeLinear(y, *WIDE), f32(0.5))


def pairs(g, x, w):
    bias = g.DequantizeLinear(w.bias, STEP * w.scale, axis=0)
    return paired(g, g.Gemm(paired(g, x), g.DequantizeLinear(w.codes, w.scale, w.zero), bias), *WIDE)


SPELLINGS = dynamic, scale_by_scale, static_with_integer_bias, one_node, to_float, qlinear, qgemm, pairs


def opened(model, accuracy="exact", **options):
    native_library()
    return fuser.fuse(model, target="fuser", accuracy=accuracy, **options)


def rounders(model):
    return Counter(x.op_type for x in model.graph.node if x.op_type[0] == "Q" or "Integer" in x.op_type)


@pytest.mark.parametrize(("dtype", "each"), [(s8, False), (u8, True)])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_product_becomes_the_weight_on_float_activations(g, spelling, dtype, each):
    w, x = Weight(g, dtype, each), g.x(5, K)
    case = g.case(spelling(g, x, w))
    result, expected = opened(case.model, strict=True), case.feeds[x] @ w.floats + w.float_bias
    assert [(each.status, bool(each.proof)) for each in result.report.weights] == [("fused", True)]
    assert not any("uantize" in op for op in result.report.operators_after)
    assert_close(run(result.model, case.feeds), [expected])
    assert_close(run(case.model, case.feeds), [expected], 0.03)


@pytest.mark.parametrize("spelling", [dynamic, qlinear, pairs])
@pytest.mark.parametrize(
    ("options", "advice"),
    [({"target": "fuser"}, "--accuracy int8"), ({"accuracy": "exact"}, "--target fuser --accuracy int8")],
)
def test_otherwise_the_results_stay_and_the_flag_is_advised(g, spelling, options, advice):
    case = g.case(spelling(g, g.x(5, K), Weight(g)))
    result = fuser.fuse(case.model, **options)
    assert rounders(result.model) == rounders(case.model)
    assert [each.options for each in result.report.suggestions].count(advice) == 1
    np.testing.assert_array_equal(run(result.model, case.feeds), run(case.model, case.feeds))


@pytest.mark.parametrize(
    ("step", "zero", "limits"),
    [(0.0113, 0, (0, 0.0113 * 255)), (2 / 255, 127, (-254 / 255, 256 / 255)), (0.00713, 100, (-99, 99))],
)
def test_a_range_that_may_stand_for_an_activation_still_clips(g, step, zero, limits):
    w, x = Weight(g), g.x(5, K)
    y = g.MatMul(paired(g, x), g.DequantizeLinear(w.codes, w.scale, w.zero))
    case = g.case(paired(g, y, f32(step), u8(zero)))
    assert_close(run(opened(case.model).model, case.feeds), [np.clip(case.feeds[x] @ w.floats, *limits)])


def test_no_clip_is_left_where_the_sign_is_known(g):
    y = g.cast(g.Softmax(pairs(g, g.x(5, K), Weight(g))), f32)
    y = g.Where(g.IsNaN(y), f32(0), y)
    case = g.case(paired(g, g.Transpose(paired(g, y, f32(0.00213), u8(0))), f32(0.00213), u8(0)))
    assert not {"Clip", "QuantizeLinear"} & opened(case.model).report.operators_after.keys()


def test_codes_that_something_else_reads_stay(g):
    w, x = Weight(g), g.x(5, K)
    codes = g.QuantizeLinear(x, STEP, MIDDLE)
    y = g.MatMul(g.DequantizeLinear(codes, STEP, MIDDLE), g.DequantizeLinear(w.codes, w.scale, w.zero))
    case = g.case(y, codes, g.DequantizeLinear(codes, 2 * STEP, MIDDLE))
    first, *others = run(opened(case.model).model, case.feeds)
    assert_close(first, case.feeds[x] @ w.floats)
    assert_close(others, run(case.model, case.feeds)[1:], {"uint8": 0, "float32": 0})


@pytest.mark.parametrize("fault", ["no scale", "another's scale", "another zero point", "sums are read"])
def test_a_product_that_is_not_undone_stays(g, fault):
    w, x = Weight(g), g.x(5, K)
    codes, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
    sums = g.MatMulInteger(codes, w.codes, MIDDLE if fault == "another zero point" else zero, w.zero)
    other = {"no scale": w.scale, "another's scale": g.DynamicQuantizeLinear(g.Abs(x), outputs=3)[1]}
    case = g.case(g.Mul(g.cast(sums, f32), other.get(fault, scale)), *[sums] * (fault == "sums are read"))
    result = opened(case.model, strict=True)
    assert rounders(result.model) == {"MatMulInteger": 1}
    assert_close(run(result.model, case.feeds)[:1], run(case.model, case.feeds)[:1])


def test_a_factor_for_each_row_is_no_scale_of_the_weight(g):
    w, x, rows = Weight(g, each=True), g.x(N, K), g.normal(N, 1)
    codes, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
    y = g.Mul(g.cast(g.MatMulInteger(codes, w.codes, zero, w.zero), f32), g.Mul(scale, w.scale))
    case = g.case(g.Mul(y, rows))
    assert_close(run(opened(case.model).model, case.feeds), [case.feeds[x] @ w.floats * rows])


def test_a_weight_on_the_left(g):
    w, x = Weight(g, u8), g.x(K, 5)
    rows = g.rng.uniform(1, 2, (N, 1)).astype(f32)
    codes, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
    sums = g.cast(g.MatMulInteger(w.codes.T, codes, w.zero, zero), f32)
    case = g.case(g.Mul(g.Mul(sums, rows * w.scale), scale))
    assert_close(run(opened(case.model, strict=True).model, case.feeds), [w.floats.T * rows @ case.feeds[x]])


@pytest.mark.parametrize(
    ("kernel", "strides", "stays"), [((4,), [2], 0), ((2, 2), [2, 2], 0), ((2, 2), [1, 1], 1)]
)
def test_a_dynamic_convolution_is_opened_if_it_is_a_product(g, kernel, strides, stays):
    w = Weight(g, u8)
    codes, scale, zero = g.DynamicQuantizeLinear(g.x(2, 16, *[8] * len(kernel)), outputs=3)
    sums = g.ConvInteger(codes, w.codes.T.reshape(N, 16, *kernel), zero, w.zero, strides=strides)
    each = g.rng.uniform(1e-3, 9e-3, (N, *[1] * len(kernel))).astype(f32)
    case = g.case(g.Mul(g.cast(sums, f32), g.Mul(scale, each)))
    result = opened(case.model)
    assert rounders(result.model)["ConvInteger"] == stays
    assert_close(run(result.model, case.feeds), run(case.model, case.feeds), 0.02)


def test_static_convolutions_keep_their_pairs_and_those_between_them(g):
    def conv(x):
        kernel = g.DequantizeLinear(g.rng.integers(-60, 61, (4, 4, 3, 3), s8), f32(5e-3))
        return paired(g, g.Conv(x, kernel, pads=[1] * 4))

    y = conv(paired(g, g.Tanh(paired(g, g.Sigmoid(conv(paired(g, g.x(2, 4, 4, 4))))))))
    case = g.case(pairs(g, g.Flatten(y), Weight(g)))
    result = opened(case.model, strict=True)
    assert rounders(result.model) == {"QuantizeLinear": 5}
    assert_close(run(result.model, case.feeds), run(case.model, case.feeds), 0.03)


@pytest.mark.slow
def test_qattention_with_a_mask_and_a_past(g):
    w, mask = Weight(g, each=True, n=3 * N), g.input(np.array([[0, 1, 1, 1, 1], [1, 1, 1, 1, 1]], np.int32))
    codes, scale, zero = g.DynamicQuantizeLinear(g.x(2, 3, K), outputs=3)
    inputs = codes, w.codes, w.float_bias, scale, w.scale, mask, zero, w.zero, g.x(2, 2, 2, 2, N // 2)
    case = g.case(*g.QAttention(*inputs, num_heads=2, unidirectional=1, outputs=2, **MS))
    result = opened(case.model, strict=True)
    assert result.report.operators_after["TiledAttention"] == 1
    assert_close(run(result.model, case.feeds), run(case.model, case.feeds), 0.03)


@pytest.mark.slow
def test_verify_holds_the_result_to_float_activations(g):
    case = g.case(dynamic(g, g.x(5, K), Weight(g)))
    result = opened(case.model, check=True)
    found = result.verification
    assert found.passed
    assert "float activations" in found.notes[0]
    assert 0.999 < found.distances[0].cosine < 1
    wrong = onnx.ModelProto.FromString(case.model.SerializeToString())
    scale = next(each for each in wrong.graph.initializer if each.data_type == 1 and not each.dims)
    scale.raw_data = (onnx.numpy_helper.to_array(scale) * f32(1.002)).tobytes()
    assert not fuser.verify(wrong, result.model).passed


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("style", ["dynamic", "optimized", "QDQ", "QOperator"])
def test_the_layers_of_a_quantized_export_are_fused(style, tmp_path, caplog):
    from onnxruntime import quantization
    from onnxruntime.transformers.optimizer import optimize_model

    caplog.set_level(logging.ERROR)
    rng, path, source = np.random.default_rng(0), tmp_path / "int8.onnx", tmp_path / "float.onnx"
    ids = rng.integers(0, 32, (2, 12))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}
    source.write_bytes(BERT.read_bytes())
    if style == "optimized":
        optimize_model(str(BERT), "bert", opt_level=0).save_model_to_file(str(source))
    if style in ("dynamic", "optimized"):
        quantization.quantize_dynamic(source, path, extra_options={"DefaultTensorType": 1})
    else:
        feeds = iter([feed])
        reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
        quantization.quantize_static(source, path, reader, quant_format=quantization.QuantFormat[style])
    result = opened(path, "int8", strict=True)
    assert not rounders(result.model)
    assert Counter(each.kind for each in result.report.layers if not each.reason) == {
        "attention": 2,
        "norm": 5,
        "activation": 2,
    }
    assert_close(run(result.model, feed), run(BERT, feed), 0.05)
