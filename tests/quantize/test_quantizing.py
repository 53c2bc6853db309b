"""`--quantize`: which matrices it takes, how finely, and what the result is held to."""

import numpy as np
import onnx
import pytest
from onnx import helper

import fuser
from fuser.formats import Scheme
from fuser.quantize import rounding
from fuser.weights import writing
from matchers.lazy.expr import Window
from tests.running import run
from tests.weights.checking import assert_settled, operators, stored_bytes

K, N, WORDS = 96, 48, 200
# Of Gaussian values in blocks of 32. Rounding to the nearest of 16 even levels gives 0.080.
MOST_ERROR = {4: 0.078, 8: 0.0055}


def relative(got, want):
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want.astype(np.float64))


def quantize(case, how="int4", **options):
    """The result agrees with the quantized weights by `check`, and lies near the float model."""
    result = fuser.fuse(case.model, quantize=how, check=True, inputs=case.feeds, **options)
    assert result.verification.passed
    for got, want in zip(run(result.model, case.feeds), run(case.model, case.feeds), strict=True):
        assert relative(got, want) < (0.2 if how == "int4" else 0.02)
    assert all(each.from_float == "quantized" and each.proof for each in result.report.weights)
    return result


def bits(result):
    return [each.bits for each in result.report.weights]


CONSUMERS = {
    "matmul": lambda g: g.MatMul(g.x(2, 3, K), g.normal(K, N)),
    "on the left": lambda g: g.MatMul(g.normal(N, K), g.x(K, 5)),
    "transposed": lambda g: g.MatMul(g.x(3, K), g.Transpose(g.normal(N, K))),
    "constant": lambda g: g.MatMul(g.x(3, K), g.constant_node(g.normal(K, N))),
    "gemm": lambda g: g.Gemm(g.x(3, K), g.normal(K, N), g.normal(N), alpha=0.5),
    "gemm transposed": lambda g: g.Gemm(g.x(3, K), g.normal(N, K), transB=1),
    "einsum": lambda g: g.Einsum(g.x(2, 3, K), g.normal(4, K, 12), equation="bsd,hde->bshe"),
    "conv": lambda g: g.Conv(g.x(2, K, 5), g.normal(N, K, 1)),
    "ragged": lambda g: g.MatMul(g.x(3, 77), g.normal(77, 19)),
    "float16": lambda g: g.MatMul(g.x(3, K, dtype=np.float16), g.normal(K, N, dtype=np.float16)),
    "cast": lambda g: g.MatMul(g.x(3, K), g.cast(g.normal(K, N, dtype=np.float16), np.float32)),
    "repeated": lambda g: g.MatMul(g.x(2, 3, K), g.Expand(g.normal(K, N), [2, K, N])),
}


@pytest.mark.parametrize("how", ["int4", "int8"])
@pytest.mark.parametrize("name", CONSUMERS)
def test_every_consumer(g, target, name, how):
    case = g.case(CONSUMERS[name](g))
    result = quantize(case, how, target=target)
    (found,) = result.report.weights
    assert found.bits == int(how[-1])
    assert 0 < found.error < MOST_ERROR[found.bits]
    assert found.bytes_after < found.bytes_before
    assert_settled(result, target=target, quantize=how)


def test_nothing_is_quantized_unless_asked(g):
    case = g.case(CONSUMERS["matmul"](g))
    assert operators(fuser.fuse(case.model).model) == operators(case.model)
    with pytest.raises(fuser.FuserError, match="int8 or int4"):
        fuser.fuse(case.model, quantize="int3")


def language_model(g, copied):
    table = g.normal(WORDS, 128)
    name = g.constant(table)
    hidden = g.Tanh(g.MatMul(g.Gather(name, g.input(np.arange(7)[None])), g.normal(128, 128) / 10))
    return g.case(g.MatMul(hidden, table.T if copied else g.Transpose(name)))


@pytest.mark.parametrize("copied", [False, True])
def test_a_tied_head_and_its_embedding_are_one_tensor_of_8_bits(g, target, copied):
    result = quantize(language_model(g, copied), target=target)
    assert bits(result) == [8, 4, 8]
    assert stored_bytes(result.model) < 2 * WORDS * 128


def rms(g, x):
    return g.Div(x, g.Sqrt(g.ReduceMean(g.Mul(x, x), [-1])))


NORMS = {
    "layer": lambda g, x, gain: g.LayerNormalization(x, gain, g.normal(K)),
    "spelled": lambda g, x, gain: g.Mul(gain, rms(g, x)),
    "cast and scaled": lambda g, x, gain: g.Mul(
        g.Mul(rms(g, x), g.cast(gain.astype(np.float16), np.float32)), np.float32(0.1)
    ),
    "last row": lambda g, x, gain: g.Slice(g.Add(g.Mul(rms(g, x), gain), g.normal(K)), [-1], [9], [1]),
}


def normed_model(g, norm, outlier):
    """A projection and then a head, each after a norm. Neither reads the features that stand out."""
    gain, matrices = np.ones(K, np.float32), [g.normal(K, K), g.normal(K, WORDS)]
    gain[::32] = outlier
    y = g.Gather(g.normal(WORDS, K), g.input(g.rng.integers(0, WORDS, (2, 3))))
    for matrix, own in zip(matrices, (np.where(gain > 1, 9, gain), gain), strict=True):
        matrix[::32] = 0
        y = g.MatMul(NORMS[norm](g, y, own), matrix)
    case = g.case(y)
    case.model.graph.node[-1].output[0] = case.model.graph.output[0].name = "logits"
    return case


def accuracies(result):
    return [each.accuracy for each in result.report.weights[1:]]


@pytest.mark.parametrize("norm", NORMS)
def test_a_head_whose_norm_makes_outliers_gets_finer_activations(g, norm):
    case, options = normed_model(g, norm, 200), {"target": "fuser", "accuracy": "int8"}
    result = fuser.fuse(case.model, quantize="int8", **options)
    assert accuracies(result) == accuracies(fuser.fuse(result.model, **options)) == ["int8", "int16"]
    assert relative(run(result.model, case.feeds)[0], run(case.model, case.feeds)[0]) < 0.05


@pytest.mark.parametrize(("outlier", "target"), [(4, "fuser"), (200, "onnxruntime")])
def test_any_other_head_keeps_the_accuracy_that_was_asked_for(g, outlier, target):
    result = fuser.fuse(
        normed_model(g, "layer", outlier).model, quantize="int8", accuracy="int8", target=target
    )
    assert accuracies(result) == ["int8", "int8"]


def test_a_router_and_a_tiny_matrix_stay_float(g):
    x = g.x(3, K)
    weights, _ = g.TopK(g.Softmax(g.MatMul(x, g.normal(K, 64))), [2], outputs=2)
    result = quantize(g.case(weights, g.MatMul(x, g.normal(K, 4)), g.MatMul(x, g.normal(K, N))))
    assert [each.n for each in result.report.weights] == [N]
    notes = " ".join(result.report.notes)
    assert "router" in notes
    assert "tiny" in notes


def test_a_table_of_rotations_stays_float(g):
    cosines = g.Gather(np.cos(g.normal(WORDS, 64)), g.input(np.arange(3)))
    result = quantize(g.case(g.Mul(g.x(2, 3, 64), g.Unsqueeze(cosines, [0]))))
    assert result.report.weights == ()


@pytest.mark.parametrize("way", ["branch", "where", "rotary", "attention"])
def test_a_table_of_factors_stays_float_however_its_rows_arrive(g, target, way):
    tables, places = [g.constant(g.normal(128, 16)) for _ in range(2)], g.input(np.arange(3)[None])
    if way == "branch":
        bodies = [g.body(), g.body()]
        then, other = (body.graph(body.Gather(x, places)) for body, x in zip(bodies, tables, strict=True))
        y = g.Mul(g.x(1, 3, 16), g.If(g.input(np.array(True)), then_branch=then, else_branch=other))
    elif way == "where":
        y = g.Mul(g.x(1, 3, 16), g.Where(g.input(np.array(True)), *(g.Gather(x, places) for x in tables)))
    elif way == "rotary":
        y = g.RotaryEmbedding(g.x(1, 2, 3, 32), places, *tables, domain="com.microsoft")
    else:
        features = [g.x(1, 3, 64) for _ in range(3)] + [g.x(1, 2, 4, 32) for _ in range(2)]
        lengths = g.input(np.array([6], np.int32)), g.input(np.array(7, np.int32))
        heads = {"num_heads": 2, "kv_num_heads": 2, "do_rotary": 1}
        y = g.GroupQueryAttention(*features, *lengths, *tables, domain="com.microsoft", outputs=3, **heads)[0]
    report = fuser.explain(g.case(y).model, target=target, quantize="int8")
    assert report.weights == ()


ANGLES = np.outer(np.arange(400), 10_000 ** -np.linspace(0, 1, 33))
FOURIER = np.hanning(400)[:, None] * np.exp(2j * np.pi * np.outer(np.arange(400), np.arange(33)) / 400)
SINUSOIDS = {
    "positions": np.hstack([np.sin(ANGLES), np.cos(ANGLES)]),
    "windowed cosines": FOURIER.real,
    "cosines, then sines": np.hstack([FOURIER.real, FOURIER.imag]),
    "cosines and sines in turns": np.stack([FOURIER.real, FOURIER.imag], -1).reshape(400, -1),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", SINUSOIDS)
def test_sines_and_cosines_stay_float_whatever_reads_them(g, name, dtype):
    table = SINUSOIDS[name].astype(dtype)
    rows = g.Add(g.Gather(table, g.input(np.arange(3))), g.x(3, table.shape[1], dtype=dtype))
    report = fuser.explain(g.case(rows, g.MatMul(g.x(3, 400, dtype=dtype), table)).model, quantize="int8")
    assert report.weights == ()
    assert any("left 2 weights float: a table of sines" in note for note in report.notes)


@pytest.mark.parametrize("kept", [0.02, 0.5, 1])
def test_a_sparse_or_smooth_matrix_is_no_table_of_sines(g, kept):
    matrix = g.normal(128, 128) * (g.rng.random((128, 128)) < kept) + np.float32(5 * (kept == 1))
    (found,) = fuser.explain(g.case(g.MatMul(g.x(3, 128), matrix)).model, quantize="int8").weights
    assert found.from_float == "quantized"


@pytest.mark.parametrize(("unused", "noise"), [(110, 0), (200, 0), (200, 1e-3)])
def test_an_embedding_may_start_with_the_like_rows_of_unused_tokens(g, unused, noise):
    table = g.normal(400, 64)
    table[:unused] = table[0] + np.float32(noise) * g.normal(unused, 64)
    assert fuser.explain(g.case(g.Gather(table, g.input(np.arange(3)))).model, quantize="int8").weights


@pytest.mark.parametrize("fault", ["nan", "overridable", "float64"])
def test_what_cannot_be_quantized_is_named_and_passes_strict(g, fault):
    dtype = np.float64 if fault == "float64" else np.float32
    matrix = g.normal(K, N, dtype=dtype)
    matrix[5, 5] = np.nan if fault == "nan" else 0
    name = g.constant(matrix, g.declare(dtype, (K, N)) if fault == "overridable" else None)
    case = g.case(g.MatMul(g.x(3, K, dtype=dtype), name))
    result = fuser.fuse(case.model, quantize="int8", strict=True)
    assert operators(result.model) == operators(case.model)
    word = {"nan": "NaN", "overridable": "--freeze-initializers"}.get(fault, fault)
    assert any("--quantize left 1 weight float" in note and word in note for note in result.report.notes)


def test_matrices_in_a_function_and_in_branches(g):
    inner = g.body()
    call = g.function("linear", inner, inner.MatMul(inner.declare(np.float32, None), g.normal(K, N)))
    x, branches = g.x(3, K), {}
    for name in ("then_branch", "else_branch"):
        body = g.body()
        branches[name] = body.graph(body.MatMul(x, g.normal(K, N)))
    assert bits(quantize(g.case(call(x), g.If(g.input(np.array(True)), **branches)))) == [4, 4, 4]


@pytest.mark.parametrize("size", [1e-30, 1e-7, 1, 1e30])
@pytest.mark.parametrize("width", [4, 8])
def test_the_error_does_not_depend_on_the_size_of_the_values(g, size, width):
    matrix = g.normal(64, 256) * np.float32(size * 100)
    matrix[0], matrix[1, :32] = 0, matrix[1, 0]
    weight, error = rounding.quantized(
        lambda window: window.of(matrix), 64, 256, Scheme.usual(width), half=False
    )
    values = weight.dequantized(Window(0, 0, 64))
    assert error == pytest.approx(relative(values, matrix), rel=1e-3)
    assert error < MOST_ERROR[width]
    assert not values[0].any()
    assert weight.codes.max() < 2**width


def blocks_and_norms(result):
    attributes = [{x.name: x.i for x in node.attribute} for node in result.model.graph.node]
    return [(each["block_size"], each.get("code_norm")) for each in attributes if "block_size" in each]


@pytest.mark.parametrize(
    ("k", "spike", "block"), [(256, 0, 128), (250, 0, 128), (192, 0, 64), (96, 0, 32), (256, 15, 32)]
)
def test_int8_products_get_the_longest_blocks_that_stay_precise(g, k, spike, block):
    spiky = g.normal(k, N)
    spiky[::128] += spike * spiky.std()
    x = g.x(20, k)
    case = g.case(g.MatMul(x, g.normal(k, N)), g.MatMul(x, spiky))
    ((size, norm),) = blocks_and_norms(quantize(case, "int8", target="fuser", accuracy="int8"))
    assert size == block
    assert 170 < norm < 190


def test_long_blocks_join_whatever_the_type_of_their_scales(g):
    x = g.x(20, 256)
    case = g.case(
        g.MatMul(x, g.normal(256, N)), g.Mul(g.MatMul(x, g.normal(256, N)), g.constant(np.float32(0.3)))
    )
    (node,) = quantize(case, "int8", target="fuser", accuracy="int8").model.graph.node
    assert helper.get_node_attr_value(node, "scale_type") == b"float32"


@pytest.mark.parametrize(
    "options", [{"accuracy": "int8"}, {"target": "fuser"}, {"target": "fuser", "accuracy": "int16"}]
)
def test_other_products_keep_the_finest_blocks(g, options):
    result = quantize(g.case(g.MatMul(g.x(20, 256), g.normal(256, N))), "int8", **options)
    assert blocks_and_norms(result) == [(32, None)]
    assert result.report.weights[0].error < MOST_ERROR[8]


def test_the_check_sees_a_weight_that_is_not_the_quantized_one(g, monkeypatch):
    monkeypatch.setattr(writing, "pad_last", lambda patch, x, *_: patch.op("Mul", x, patch.scalar(1.01)))
    with pytest.raises(fuser.CheckError, match="failed"):
        fuser.fuse(g.case(CONSUMERS["matmul"](g)).model, quantize="int4", check=True)


def test_the_distance_from_the_float_model(g, tmp_path):
    hidden = g.MatMul(g.x(5, K), g.normal(K, N) / 8)
    g.MatMul(hidden, g.normal(N, WORDS) / 4, outputs=["logits"])
    case = g.case("logits", hidden)
    result = quantize(case)
    (want, rows), (got, near) = run(case.model, case.feeds), run(result.model, case.feeds)
    p, q = (np.exp(x) / np.exp(x).sum(1, keepdims=True) for x in (want, got))
    cosine = ((rows * near).sum(1) / np.linalg.norm(rows, axis=1) / np.linalg.norm(near, axis=1)).mean()
    onnx.save(result.model, tmp_path / "small.onnx")
    apart = fuser.verify(case.model, tmp_path / "small.onnx", inputs=case.feeds)
    assert not apart.passed
    for logits, embedding in (result.verification.distances, apart.distances):
        assert logits.kl == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=1e-2)
        assert logits.top1_agreement == (want.argmax(1) == got.argmax(1)).mean()
        assert (embedding.cosine, embedding.kl) == (pytest.approx(cosine, rel=1e-5), None)


@pytest.mark.parametrize("tables", [1, 2], ids=["squared", "recommender"])
def test_rows_that_multiply_rows_are_embeddings(g, tables):
    rows = [g.Gather(g.normal(100, 64), g.input(np.arange(5))) for _ in range(tables)]
    report = fuser.explain(g.case(g.Mul(rows[0], rows[-1])).model, quantize="int4")
    assert [(each.from_float, each.bits) for each in report.weights] == [("quantized", 8)] * tables


def test_a_table_of_indices_stays_float(g):
    table = g.rng.integers(0, 30000, (100, 64)).astype(np.float32)
    case = g.case(g.cast(g.Gather(table, g.input(np.arange(5))), np.int64))
    result = fuser.fuse(case.model, quantize="int8")
    np.testing.assert_array_equal(run(result.model, case.feeds)[0], table[:5])


@pytest.mark.parametrize("on_a_grid", ["then_branch", "else_branch"])
def test_the_check_tells_apart_branches_that_share_their_names(g, on_a_grid):
    x, branches = g.x(2, 64), {}
    for name in ("then_branch", "else_branch"):
        matrix = np.sign(g.normal(64, 48)) if name == on_a_grid else g.normal(64, 48)
        node = helper.make_node("MatMul", [x, g.constant(matrix)], ["product"])
        output = helper.make_tensor_value_info("product", onnx.TensorProto.FLOAT, None)
        branches[name] = helper.make_graph([node], name, [], [output])
    model = g.case(g.If(g.input(np.array(True)), **branches)).model
    result = fuser.fuse(model, quantize="int4", check=True)
    assert sorted(each.from_float for each in result.report.weights) == ["quantized", "recovered"]


def test_a_matrix_that_only_starts_on_a_grid_is_rounded(g):
    matrix = g.normal(K, 4 * N)
    matrix[:32] = np.rint(matrix[:32] * 2) * np.float32(0.3)
    assert bits(quantize(g.case(g.MatMul(g.x(3, K), matrix)))) == [4]


def test_progress_runs_once_through_rounding_and_packing(g):
    case, calls = g.case(g.MatMul(g.MatMul(g.x(3, K), g.normal(K, N)), g.normal(N, K))), []
    fuser.fuse(case.model, quantize="int4", progress=lambda *call: calls.append(call))
    assert calls == [(done, 1000) for done in (225, 450, 675, 900, 1000)]
