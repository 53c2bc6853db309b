"""What quantizing leaves float: what `--keep-float` names, and whatever is no learned weight."""

import numpy as np
import onnx
import pytest
from onnx import helper

import fuser
from fuser.errors import FuserError

K, N = 96, 64
I, J = np.mgrid[:K, :N].astype(np.float64)  # noqa: E741
PLACE = J * (K - 1) / (N - 1)
RANDOM = np.random.default_rng(0)
NOISE = RANDOM.normal(size=(K, N))
BANDS = np.geomspace(2, K - 2, N)


def _cubic(x):
    return np.where(x < 1, 1.5 * x**3 - 2.5 * x**2 + 1, (x < 2) * (-0.5 * x**3 + 2.5 * x**2 - 4 * x + 2))


TABLES = {
    "causal": I <= J,
    "causal mean": (I <= J) / (J + 1),
    "average": np.full((K, N), 1 / K),
    "identity": I == J,
    "signed permutation": np.eye(K)[RANDOM.permutation(K), :N] * np.sign(NOISE),
    "one-hot": np.eye(N)[RANDOM.integers(N, size=K)],
    "mel": np.maximum(0, 1 - abs(I - BANDS) / (1 + BANDS / 10)) / BANDS,
    "linear interpolation": np.maximum(0, 1 - abs(I - PLACE)),
    "cubic interpolation": _cubic(abs(I - PLACE)),
    "resampling": np.sinc(I - PLACE),
    "cosine transform": np.cos(np.pi / K * (I + 0.5) * J),
    "alibi": -I * 2 ** (-8 * (J + 1) / N),
    "relative positions": NOISE.ravel()[(I - J + N).astype(int)],
    "decay": np.linspace(0.9, 0.999, N) ** I,
    "gaussians": np.exp(-((I - PLACE) ** 2) / 200),
    "grid": np.where(J % 2, I // 8, I % 8) / 7.3 + J / 100,
    "ids": RANDOM.integers(2000, size=(K, N)),
    "mask": np.where(I > J + 20, -6e4, NOISE),
    "one masked value": np.where((I == 70) & (J == 9), -1e4, NOISE),
    "infinite mask": np.where(I > J, -np.inf, NOISE),
    "unlike columns": NOISE * 10 ** RANDOM.uniform(-4, 1.5, (K, 1)) * 10 ** RANDOM.uniform(-4, 1.5, N),
}
WEIGHTS = {
    "positive": abs(NOISE),
    "pruned": NOISE * (abs(NOISE) > 1.7),
    "mostly unused rows": NOISE * (I < 10),
    "low rank": NOISE[:, :2] @ NOISE[:2],
    "ternary": np.sign(NOISE) * (abs(NOISE) > 0.5) * 0.37,
    "outlying columns": NOISE * np.where(I % 40 == 3, 100, 1),
    "one outlier": np.where((I == 70) & (J == 9), 3000, NOISE),
    "dead channels": NOISE * np.where(I % 5, 1, 1e-6),
    "learned positions": np.sin(I / (3 + J)) + 0.05 * NOISE,
    "large": NOISE * 1e5,
}


def read_both_ways(g, matrix):
    """By a product, and by a lookup."""
    rows = g.Gather(matrix, g.input(np.arange(3)))
    return g.case(g.MatMul(g.x(3, K, dtype=matrix.dtype), matrix), rows).model


@pytest.mark.parametrize("name", TABLES)
def test_a_computed_table_stays_float(g, name):
    dtype = np.float16 if len(name) % 2 else np.float32
    report = fuser.explain(read_both_ways(g, TABLES[name].astype(dtype)), fast=True)
    assert report.weights == ()
    assert report.matrices and all(each.reason for each in report.matrices)


@pytest.mark.parametrize("name", WEIGHTS)
def test_an_unusual_learned_weight_is_quantized(g, name):
    model = read_both_ways(g, WEIGHTS[name].astype(np.float32))
    assert len(fuser.explain(model, quantize="int8").weights) == 2


def test_biases_on_scores_stay_float(g):
    biases = g.Transpose(g.Gather(g.normal(K, 16), g.input(np.arange(9).reshape(3, 3))), perm=[2, 0, 1])
    (table,) = fuser.explain(g.case(g.Softmax(g.Add(g.x(16, 3, 3), biases))).model, quantize="int8").matrices
    assert "scores" in table.reason


@pytest.fixture
def named(g):
    """Three products, of which the last is tied to an embedding."""
    table = g.constant(g.normal(N, K))
    rows = g.Gather(table, g.input(np.arange(3)))
    hidden = g.MatMul(g.MatMul(rows, g.normal(K, K)), g.normal(K, K))
    model = g.case(g.MatMul(hidden, g.Transpose(table))).model
    products = [node for node in model.graph.node if node.op_type == "MatMul"]
    for node, name in zip(
        products, ["/layers[0]/MatMul", "/layers[1]/MatMul", "/lm_head/MatMul"], strict=True
    ):
        node.name = name
    next(x for x in model.graph.initializer if x.name == products[1].input[1]).name = "onnx::MatMul_7"
    products[1].input[1] = "onnx::MatMul_7"
    helper.set_metadata_props(products[0], {"pkg.torch.onnx.name_scopes": "['', 'model.first', 'linear']"})
    return model


@pytest.mark.parametrize(
    ("patterns", "quantized"),
    [
        ("/layers[0]/MatMul", 3),
        ("*[[]0]*", 3),
        ("onnx::MatMul_[5-8]", 3),
        ("model.first", 3),
        ("*lm_head*", 2),
        (["/layers*", "*lm_head*,*lm*"], 0),
    ],
)
def test_a_pattern_names_matrices_or_their_readers(named, patterns, quantized):
    report = fuser.fuse(named, quantize="int8", keep_float=patterns, check=True).report
    assert len(report.weights) == quantized
    assert report.matrices and all("--keep-float" in each.reason for each in report.matrices)


@pytest.mark.parametrize(
    ("pattern", "hint"), [("lm_head", '"*lm_head*"'), ("*lm_haed*", '"*lm_head*"'), ("zzz", "Netron")]
)
def test_a_pattern_that_matches_nothing_is_an_error(named, pattern, hint):
    with pytest.raises(FuserError, match="matches no matrix and no node") as error:
        fuser.fuse(named, bits=5, keep_float=["/layers*", pattern])
    assert hint in str(error.value)


def test_it_needs_quantizing(named):
    with pytest.raises(FuserError, match="no effect without --quantize"):
        fuser.fuse(named, keep_float="*")


def test_a_pattern_that_keeps_nothing_gets_a_note(g):
    model = g.case(g.Relu(g.MatMul(g.x(3, K), g.normal(K, N)))).model
    model.graph.node[-1].name = "last"
    report = fuser.explain(model, quantize="int8", keep_float="last")
    assert report.weights and any("'last' matches no float matrix" in note for note in report.notes)


def test_a_kept_matrix_is_not_recovered_either(g):
    model = g.case(g.MatMul(g.x(3, K), WEIGHTS["ternary"].astype(np.float32))).model
    assert fuser.explain(model, fast=True).weights
    assert not fuser.explain(model, fast=True, keep_float="*").weights


def test_in_a_folder_one_model_may_match(g, named, tmp_path):
    onnx.save(named, tmp_path / "a.onnx")
    named.graph.node[-1].name = "other"
    onnx.save(named, tmp_path / "b.onnx")
    report = fuser.explain(tmp_path, quantize="int8", keep_float="other")
    assert [len(each.weights) for each in report.models] == [4, 2]
    with pytest.raises(FuserError, match="did you mean"):
        fuser.explain(tmp_path, quantize="int8", keep_float="othr")


@pytest.mark.parametrize(("pattern", "quantized"), [("call1", 1), ("product", 0)])
def test_a_call_and_the_nodes_of_its_function_have_names(g, pattern, quantized):
    model = g.case(g.MatMul(g.MatMul(g.x(3, K), g.normal(K, K)), g.normal(K, N))).model
    body = [helper.make_node("MatMul", ["x", "w"], ["y"], name="product")]
    model.functions.append(
        helper.make_function("local", "Linear", ["x", "w"], ["y"], body, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    for index, node in enumerate(x for x in model.graph.node if x.op_type == "MatMul"):
        node.op_type, node.domain, node.name = "Linear", "local", f"call{index}"
    assert len(fuser.explain(model, quantize="int8", keep_float=pattern).weights) == quantized


@pytest.mark.parametrize("pattern", ["attention", "attention/MatMul"])
def test_an_opened_node_is_known_by_both_names(g, pattern):
    y = g.Attention(g.x(1, 3, N), g.normal(N, 3 * N), g.normal(3 * N), num_heads=4, domain="com.microsoft")
    model = g.case(y).model
    model.graph.node[-1].name = "attention"
    assert [each.node for each in fuser.explain(model, fast=True).weights] == ["attention/MatMul"]
    assert not fuser.explain(model, fast=True, keep_float=pattern).weights
