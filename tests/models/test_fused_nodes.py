"""Layer nodes that are fused already: ONNX's own, and those of onnxruntime's optimizer and model builder."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import fuser
from fuser.passes.layers import excerpts
from fuser.registry import OPERATORS
from fuser.run.engine import Engine
from fuser.targets.versions import version_key
from tests.models.exports import assert_reasons_agree, assert_settled, domains, renderings
from tests.run.builders import parsed
from tests.running import assert_close, run
from tests.weights.checking import operators, unread

MS = "com.microsoft"
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def single(op, inputs, outputs="y", *, stored="", domain=MS, opset=21, **attrs):
    """A model of one node, and its feeds. The inputs that `stored` names are constants."""
    given = {name: array for name, array in inputs.items() if array is not None}
    node = helper.make_node(
        op, [name if name in given else "" for name in inputs], outputs.split(","), domain=domain, **attrs
    )
    feeds = {name: array for name, array in given.items() if name not in stored.split()}
    graph = helper.make_graph(
        [node],
        op,
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for k, x in feeds.items()
        ],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in node.output if name],
        [numpy_helper.from_array(given[name], name) for name in stored.split()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MS, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


X, ROW = noise(2, 3, 32), {"g": noise(32), "b": noise(32)}
QKV = {"q": X, "k": noise(2, 3, 32), "v": noise(2, 3, 32)}
PAST = {"pk": noise(2, 4, 5, 8), "pv": noise(2, 4, 5, 8)}
TABLES = {"cos": noise(16, 4), "sin": noise(16, 4)}
POSITIONS = np.array([[0, 1, 2], [7, 5, 9]])
PADDING = np.array([[0, 1, 1], [1, 1, 0]], np.int32)
WEIGHTS = {"x": X, "w": noise(32, 96) / 4, "b": noise(96)}


def grouped(tokens, ends, *, packed=False, **attrs):
    q, k, v = (noise(len(ends), tokens, 16 * heads) for heads in (4, 2, 2))
    inputs = (
        {"q": np.concatenate([q, k, v], -1), "k": None, "v": None} if packed else {"q": q, "k": k, "v": v}
    )
    inputs |= {name: noise(len(ends), 2, max(ends) - tokens, 16) for name in ("pk", "pv")}
    inputs |= {"ends": np.array(ends, np.int32) - 1, "total": np.array(max(ends), np.int32)}
    inputs |= {name: noise(16, 8) for name in TABLES if attrs.get("do_rotary")}
    return single("GroupQueryAttention", inputs, "y,k1,v1", num_heads=4, kv_num_heads=2, **attrs)


COVERED = {
    "layer norm": single("LayerNormalization", {"x": X, **ROW}, stored="g b", domain=""),
    "rms norm": single("RMSNormalization", {"x": X, "g": ROW["g"]}, stored="g", domain="", opset=23),
    "simplified": single(
        "SimplifiedLayerNormalization", {"x": X, "g": ROW["g"]}, stored="g", domain="", epsilon=0.1
    ),
    "skip": single(
        "SkipLayerNormalization", {"x": X, "s": QKV["k"], **ROW, "c": noise(32)}, "y,,,sum", stored="g b c"
    ),
    "skip simplified": single(
        "SkipSimplifiedLayerNormalization", {"x": X, "s": QKV["k"], "g": ROW["g"]}, "y,,,sum", stored="g"
    ),
    "gelu": single("Gelu", {"x": X}, domain="", approximate="tanh"),
    "bias gelu": single("BiasGelu", {"x": X, "b": ROW["b"]}, stored="b"),
    "fast gelu": single("FastGelu", {"x": X, "b": ROW["b"]}, stored="b"),
    "quick gelu": single("QuickGelu", {"x": X}),
    "rotary": single("RotaryEmbedding", {"x": X, "p": POSITIONS, **TABLES}, stored="cos sin"),
    "rotary from an offset": single(
        "RotaryEmbedding",
        {"x": noise(2, 4, 3, 8), "p": np.array([6]), **TABLES},
        stored="cos sin",
        interleaved=1,
    ),
    "partial rotary": single(
        "RotaryEmbedding",
        {"x": X, **TABLES, "p": POSITIONS},
        stored="cos sin",
        domain="",
        opset=23,
        num_heads=2,
        rotary_embedding_dim=8,
    ),
    **{
        f"rotary by three positions, layout {layout}": single(
            "MRotaryEmbedding",
            {"x": X, "p": np.stack([POSITIONS, POSITIONS + 3, 15 - POSITIONS]), **TABLES},
            stored="cos sin",
            mrope_section=sections,
            mrope_layout=layout,
            num_heads=2,
            rotary_embedding_dim=8,
        )
        for layout, sections in enumerate([[1, 2, 1], [2, 1, 1]])
    },
    "multi-head": single(
        "MultiHeadAttention", {**QKV, "b": WEIGHTS["b"], "m": PADDING}, stored="b", num_heads=4
    ),
    "multi-head with a cache": single(
        "MultiHeadAttention",
        {**QKV, "b": None, "m": None, "a": noise(1, 4, 3, 8), **PAST},
        "y,k1,v1",
        num_heads=4,
    ),
    "projecting": single("Attention", {**WEIGHTS, "m": PADDING}, stored="w b", num_heads=4),
    "projecting with lengths": single(
        "Attention", {**WEIGHTS, "m": np.array([2, 3], np.int32)}, stored="w b", num_heads=4
    ),
    "projecting with a cache": single(
        "Attention",
        {**WEIGHTS, "m": None, "past": noise(2, 2, 4, 5, 8)},
        "y,present",
        stored="b",
        num_heads=4,
        unidirectional=1,
    ),
    "projecting, causal and padded": single(
        "Attention", {**WEIGHTS, "m": PADDING}, stored="w b", num_heads=4, unidirectional=1
    ),
    "standard": single(
        "Attention",
        {**QKV, "m": None, **PAST},
        "y,k1,v1",
        domain="",
        opset=23,
        q_num_heads=4,
        kv_num_heads=4,
        is_causal=1,
    ),
    "standard with a mask": single(
        "Attention",
        {"q": noise(2, 8, 3, 8), "k": PAST["pk"], "v": PAST["pv"], "m": noise(3, 5)},
        domain="",
        opset=23,
    ),
    "grouped prompt": grouped(5, [5, 5]),
    "grouped chunk": grouped(3, [9], packed=True, do_rotary=1, softcap=2.0),
    "grouped token": grouped(1, [9, 9], do_rotary=1, rotary_interleaved=1, local_window_size=4),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COVERED)
def test_a_fused_node_becomes_ours_with_the_same_results(name):
    model, feeds = COVERED[name]
    if operators(model).keys() - {schema.name for schema in get_all_operator_schema()}:
        pytest.skip("this onnxruntime lacks the operator")
    expected, result = run(model, feeds), fuser.fuse(model, target="fuser")
    assert [(layer.status, layer.proof) for layer in result.report.layers] == [("rewritten", "sampled")]
    assert domains(result.model) - {""} == {"ai.fuser"}
    assert_close(run(result.model, feeds), expected)
    assert_settled(result, target="fuser")
    for source in (model, result.model):
        standard = fuser.unfuse(source).model
        assert domains(standard) == {""}
        assert_close(run(standard, feeds), expected)
        stock = fuser.fuse(source).model
        assert "ai.fuser" not in domains(stock)
        assert_close(run(stock, feeds, optimize=True), expected)


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [np.finfo(np.float32).min, -np.inf])
def test_a_row_that_the_bias_of_a_grouped_attention_hides_gives_zeros(hidden):
    model, feeds = grouped(3, [3])
    bias = np.zeros((1, 1, 3, 3), np.float32)
    bias[..., 0] = hidden
    model.graph.node[0].input.extend(["", "", "", "bias"])
    model.graph.initializer.append(numpy_helper.from_array(bias, "bias"))
    expected = run(model, feeds)[0]
    for result in (fuser.fuse(model, target="fuser"), fuser.unfuse(model)):
        found = run(result.model, feeds)[0]
        assert not found[:, 0].any()
        np.testing.assert_allclose(found[:, 1:], expected[:, 1:], atol=1e-5)


@pytest.mark.parametrize("target", ["onnxruntime", "fuser"])
def test_a_mask_of_open_length_may_have_one_column(target):
    model, feeds = single("Attention", {**WEIGHTS, "m": PADDING}, stored="w b", num_heads=4)
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "columns"
    written = fuser.fuse(model, target=target).model
    assert "Attention" not in operators(written)
    for each in (feeds, feeds | {"m": PADDING[:, :1]}):
        assert_close(run(written, each, optimize=True), run(model, each))


def test_the_weights_inside_onnxruntimes_attention_are_brought_out():
    found = operators(fuser.fuse(COVERED["projecting"][0]).model)
    assert (found["Attention"], found["MatMul"]) == (0, 1)


@pytest.mark.parametrize(
    ("target", "product"), [("onnxruntime", "MatMulNBits"), ("fuser", "TiledMatMulNBits")]
)
def test_a_decoders_attention_is_taken_apart_only_for_low_bit_weights(target, product):
    inputs = {"x": noise(1, 3, 128), "w": noise(128, 384), "b": noise(384), "m": None}
    inputs["past"] = noise(2, 1, 4, 5, 32)
    model, _ = single("Attention", inputs, "y,present", stored="w b", num_heads=4, unidirectional=1)
    assert operators(fuser.fuse(model, target=target).model) == {"Attention": 1}
    found = operators(fuser.fuse(model, target=target, quantize="int8", accuracy="int8").model)
    assert (found["Attention"], found[product]) == (0, 1)


@pytest.mark.parametrize(
    "case",
    [
        single("LayerNormalization", {"x": X, "g": noise(3, 32)}, stored="g", domain="", axis=1),
        single("LayerNormalization", {"x": X, **ROW}, "y,mean", stored="g b", domain=""),
        single("RMSNormalization", {"x": X, "g": noise(1)}, stored="g", domain="", opset=23),
        single("MultiHeadAttention", {**QKV, "b": None, "m": None, "a": None, **PAST}, num_heads=4),
        grouped(3, [3], local_window_size=0),
        single(
            "Attention",
            {**QKV, "q": X[:, :1], "m": None, **PAST},
            "y,k1,v1",
            domain="",
            opset=23,
            q_num_heads=4,
            kv_num_heads=4,
            is_causal=1,
        ),
    ],
)
def test_a_node_that_uses_more_than_is_covered_stays(case):
    result = fuser.fuse(case[0], target="fuser")
    (layer,) = result.report.layers
    assert (layer.status, layer.reason.code) == ("kept", "other-operator")
    assert operators(result.model) == operators(case[0])


def residual_and_norm():
    return parsed("""(float[2,3,4] x, float[2,3,4] z) => (float[2,3,4] y) <float[4] g = {1, 2, -3, 4}> {
        sum = Add(x, z)  y = LayerNormalization(sum, g, g) }""")


def test_onnxruntime_makes_no_slow_skip_norm_of_the_result(tmp_path):
    def loaded(model):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 3
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return operators(onnx.load(tmp_path / "loaded.onnx"))

    stock = fuser.fuse(residual_and_norm()).model
    assert loaded(residual_and_norm()) == {"SkipLayerNormalization": 1}
    assert loaded(stock) == {"Sum": 1, "LayerNormalization": 1}
    assert operators(fuser.fuse(stock, target="fuser").model) == {"Norm": 1}


def assert_converted(model, feeds, *, where=...):
    """In every form, wherever the original's first output is specified."""
    try:
        expected = run(model, feeds)
    except Exception:
        assert version_key(onnxruntime.__version__) < version_key("1.32")
        pytest.skip("this release does not run the original")
    tiled = fuser.fuse(model, target="fuser")
    assert [(layer.status, layer.proof) for layer in tiled.report.layers] == [("rewritten", "sampled")]
    stock = [fuser.fuse(source).model for source in (model, tiled.model)]
    for written in (tiled.model, *stock, fuser.unfuse(model).model):
        y, *presents = run(written, feeds, optimize=True)
        assert_close([y[where], *presents], [expected[0][where], *expected[1:]])


def with_open_sizes(case, axes):
    for value in case[0].graph.input:
        if value.name in axes:
            value.type.tensor_type.shape.dim[axes[value.name]].dim_param = "tokens"
    return case


@pytest.mark.slow
@pytest.mark.parametrize("attrs", [{}, {"do_rotary": 1}, {"local_window_size": 2}], ids=str)
@pytest.mark.parametrize(("tokens", "ends"), [(1, [6, 6]), (3, [6]), (6, [6, 6])])
@pytest.mark.parametrize("open_axes", [{}, {"q": 1, "k": 1, "v": 1}], ids=["fixed", "open"])
def test_a_grouped_attention_without_new_keys_reads_the_cache(tokens, ends, attrs, open_axes):
    batch = len(ends)
    inputs = {"q": noise(batch, tokens, 64), "k": noise(batch, 0, 32), "v": noise(batch, 0, 32)}
    inputs |= {name: noise(batch, 2, 6, 16) for name in PAST}
    inputs |= {"ends": np.array(ends, np.int32) - 1, "total": np.array(6, np.int32)}
    inputs |= {name: noise(16, 8) for name in TABLES if attrs.get("do_rotary")}
    case = single("GroupQueryAttention", inputs, "y,k1,v1", num_heads=4, kv_num_heads=2, **attrs)
    assert_converted(*with_open_sizes(case, open_axes))


@pytest.mark.slow
@pytest.mark.parametrize("attrs", [{}, {"local_window_size": 2}, {"causal": 0}, {"softcap": -1.0}], ids=str)
def test_a_grouped_prompt_that_is_padded_on_the_right(attrs):
    assert_converted(*grouped(5, [5, 2], **attrs), where=np.arange(5) < np.array([[5], [2]]))


LOWEST = float(np.finfo(np.float32).min)
MASKS = {
    "keys": PADDING,
    "lengths": np.array([0, 2], np.int32),
    "rows": np.array([[[0, 1, 1]] * 3, [[1, 0, 0], [0, 0, 1], [1, 1, 1]]], np.int32),
    "one column": np.array([[0], [1]], np.int32),
}


@pytest.mark.parametrize("value", [LOWEST, -1e9, -3.0])
@pytest.mark.parametrize("mask", MASKS)
def test_onnxruntimes_causal_attention_with_any_mask_value(mask, value):
    inputs = {**WEIGHTS, "m": MASKS[mask]}
    attrs = {"num_heads": 4, "unidirectional": 1, "mask_filter_value": value}
    assert_converted(*single("Attention", inputs, stored="w b", **attrs))


@pytest.mark.slow
def test_later_keys_count_where_the_mask_or_the_bias_hides_all_earlier_ones():
    bias = np.zeros((1, 1, 3, 3), np.float32)
    bias[..., 0] = LOWEST
    attrs = {"stored": "w b", "num_heads": 4, "unidirectional": 1}
    assert_converted(*single("Attention", {**WEIGHTS, "m": None, "past": None, "a": bias}, **attrs))
    assert_converted(*single("Attention", {**WEIGHTS, "m": PADDING}, mask_filter_value=-np.inf, **attrs))


def test_a_mask_value_beyond_float16_leaves_a_hidden_row_finite():
    inputs = {name: array.astype(np.float16) for name, array in WEIGHTS.items()}
    inputs["m"] = np.array([[0, 0, 0], [1, 1, 0]], np.int32)
    model, feeds = single("Attention", inputs, stored="w b", num_heads=4, mask_filter_value=LOWEST)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    assert_converted(model, feeds)


@pytest.mark.parametrize("name", ["layer norm", "quick gelu", "rotary", "multi-head", "grouped chunk"])
def test_a_conversion_that_gives_other_results_is_not_made(name, monkeypatch):
    model = COVERED[name][0]
    key = model.graph.node[0].domain, model.graph.node[0].op_type
    operator = OPERATORS[key]

    def slightly_off(layer):
        y, *others = operator.expand(layer)
        return [layer.patch.op("Mul", y, layer.patch.scalar(1.001)), *others]

    monkeypatch.setitem(OPERATORS, key, replace(operator, expand=slightly_off))
    result = fuser.fuse(model, target="fuser")
    (layer,) = result.report.layers
    assert (layer.status, layer.reason.code) == ("kept", "check-failed")
    assert operators(result.model) == operators(model)
    assert not unread(result.model)


def test_nodes_that_differ_only_in_their_weights_are_run_once(monkeypatch):
    sessions = []
    monkeypatch.setattr(excerpts, "Engine", lambda *given: sessions.append(given) or Engine(*given))
    model = parsed("""(float[b,s,4] x) => (float[b,s,4] y)
        <float[4] g = {1, 2, -3, 4}, float[4] h = {4, 3, 2, 1}> {
        a = LayerNormalization(x, g)  b = LayerNormalization(a, h)
        y = LayerNormalization <epsilon = 0.5> (b, g) }""")
    assert [layer.proof for layer in fuser.fuse(model, target="fuser").report.layers] == ["sampled"] * 3
    assert len(sessions) == 2 * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "mask",
    [noise(3, 1), noise(3, 6), noise(3, 6) > -1, np.full((3, 8), LOWEST, np.float32)],
    ids=["one key", "short", "short and boolean", "lowest"],
)
def test_the_mask_of_opset_25_may_be_short_and_is_only_added(mask):
    if version_key(onnxruntime.__version__) < version_key("1.32"):
        pytest.skip("older releases run the kernel of opset 24")
    attrs = {"domain": "", "opset": 25, "q_num_heads": 4, "kv_num_heads": 4}
    case = single("Attention", {**QKV, "m": mask, **PAST}, "y,k1,v1", **attrs)
    assert_converted(*with_open_sizes(case, {"m": 1}))


def standard(inputs, outputs="y", opset=24, **attrs):
    return single(
        "Attention", inputs, outputs, domain="", opset=opset, q_num_heads=4, kv_num_heads=4, **attrs
    )


CROSS = {"q": X, "k": noise(2, 5, 32), "v": noise(2, 5, 32)}
BY_HEADS = {"q": X, "k": PAST["pk"], "v": PAST["pv"]}
STATIC = {**CROSS, "m": None, "pk": None, "pv": None, "n": np.array([4, 2])}
CACHED = {**QKV, "b": None, "m": None, "a": None, **PAST}
ONE_WAY = {"num_heads": 4, "unidirectional": 1}
MORE = {
    "defaults": single(
        "Attention", WEIGHTS, num_heads=4, do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0
    ),
    "projecting, present alone": single("Attention", WEIGHTS, "y,present", **ONE_WAY),
    "one way": single("MultiHeadAttention", CACHED, "y,k1,v1", **ONE_WAY),
    "one way, padded": single("MultiHeadAttention", {**QKV, "b": None, "m": PADDING}, **ONE_WAY),
    "one way, biased": single("MultiHeadAttention", {**CACHED, "a": noise(1, 4, 3, 8)}, "y,k1,v1", **ONE_WAY),
    "one way, more keys": single("MultiHeadAttention", CROSS, **ONE_WAY),
    "presents alone": single("MultiHeadAttention", {**CROSS, "b": WEIGHTS["b"]}, "y,k1,v1", num_heads=4),
    "by heads, biased": single("MultiHeadAttention", {**BY_HEADS, "b": WEIGHTS["b"]}, num_heads=4),
    "lengths": single(
        "MultiHeadAttention", {**CROSS, "b": None, "m": np.array([4, 2], np.int32)}, num_heads=4
    ),
    "standard, presents alone": standard(CROSS, "y,k1,v1"),
    "integers": standard({**QKV, "m": np.array([[1, 0, 2]])}),
    "few integers": standard({**QKV, "m": np.array([[1, 0]])}),
}
NEWER = {
    "standard, causal, more keys": standard(CROSS | {"q": X[:, :1]}, is_causal=1),
    "cap and mask": standard({**QKV, "m": np.where(np.tri(3, k=-1), noise(3, 3), LOWEST)}, softcap=2.0),
    "cap, causal": standard(QKV, softcap=2.0, is_causal=1),
    "static": standard(STATIC),
    "static, causal": standard(STATIC, is_causal=1),
    "static, masked": standard(STATIC | {"m": noise(3, 5) > -1}, is_causal=1),
    "static, biased": standard(STATIC | {"m": noise(3, 5)}),
    "static window": standard(STATIC, opset=25, left_window_size=1, right_window_size=1),
    "causal window": standard({**QKV, "m": None, **PAST}, "y,k1,v1", 25, is_causal=1, left_window_size=2),
    "both sides": standard(
        {**QKV, "m": None, **PAST}, "y,k1,v1", 25, left_window_size=0, right_window_size=1
    ),
    "left side": standard(CROSS, opset=25, left_window_size=1),
    "grouped defaults": grouped(3, [3], sliding_window_cache=0, qk_output=0, k_quant_type="NONE"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MORE | NEWER)
def test_the_other_inputs_attributes_and_outputs_of_attentions(name):
    if name in NEWER and version_key(onnxruntime.__version__) < version_key("1.32"):
        pytest.skip("older releases compute it otherwise")
    assert_converted(*(MORE | NEWER)[name])


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "ends"), [(1, [6, 6]), (3, [6]), (3, [3, 3])])
def test_a_grouped_attention_rotates_by_the_positions_that_it_is_given(tokens, ends):
    model, feeds = grouped(tokens, ends, do_rotary=1)
    model.graph.node[0].input.append("p")
    model.graph.initializer.append(numpy_helper.from_array(POSITIONS[::-1][: len(ends), :tokens], "p"))
    assert_converted(model, feeds)


IDS = np.array([[3, 0, 8], [1, 1, 5]], np.int32)
EMBEDDING = {
    "ids": IDS,
    "s": IDS % 2,
    "words": noise(9, 32),
    "places": noise(6, 32),
    "kinds": noise(2, 32),
    **ROW,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{}, {"s": None, "kinds": None}, {"m": np.sort(PADDING)[:, ::-1]}, {"m": None, "p": IDS[:1] % 6}],
    ids=["segments", "none", "mask", "positions"],
)
def test_an_embedding_with_its_norm_is_taken_apart(changes):
    stored = "words places g b" + " kinds" * ("kinds" not in changes)
    model, feeds = single("EmbedLayerNormalization", EMBEDDING | changes, "y,ends,sum", stored=stored)
    model.graph.node[0].output[1] = "lengths"
    model.graph.node.append(helper.make_node("Cast", ["lengths"], ["ends"], to=onnx.TensorProto.FLOAT))
    assert_converted(model, feeds)


@pytest.mark.parametrize("target", ["onnxruntime", "fuser"])
def test_the_table_inside_an_embedding_is_quantized(target):
    inputs = EMBEDDING | {"words": noise(2000, 32)}
    model, feeds = single("EmbedLayerNormalization", inputs, "y,lengths", stored="words places kinds g b")
    model.graph.output.pop()
    written = fuser.fuse(model, target=target, quantize="int8").model
    assert written.ByteSize() < model.ByteSize() / 2
    np.testing.assert_allclose(run(written, feeds)[0], run(model, feeds)[0], atol=0.05)


KEPT = {
    "target": (COVERED["grouped chunk"][0], {}),
    "other-operator": (grouped(3, [3], local_window_size=0)[0], {"target": "fuser"}),
    "unread-operator": (single("GemmFastGelu", {"x": X, "w": noise(32, 4)})[0], {"target": "fuser"}),
    "unsupported-type": (single("Gelu", {"x": X.astype(np.float64)}, domain="")[0], {"target": "fuser"}),
    "old-opset": (single("Gelu", {"x": X}, opset=10)[0], {"target": "fuser"}),
    "one-node": (single("Relu", {"x": X}, domain="")[0], {"target": "fuser"}),
    "float-weights": (single("Attention", WEIGHTS, stored="w b", **ONE_WAY)[0], {}),
}


@pytest.mark.parametrize("code", KEPT)
def test_each_way_of_keeping_a_layer_has_its_own_reason(code):
    model, options = KEPT[code]
    if code == "unsupported-type":
        model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    report = fuser.explain(model, **options)
    assert [(layer.status, layer.reason.code) for layer in report.layers] == [("kept", code)]
    assert_reasons_agree(report)


def test_a_kind_that_is_skipped_is_said_to_be():
    report = fuser.explain(COVERED["layer norm"][0], skip="norm")
    assert (report.layers, report.skipped) == ((), ("norm",))
    assert all("not looked at, because of --skip" in text for text in renderings(report))


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [4, 7])
@pytest.mark.parametrize(("prompts", "steps"), [([3], [1, 1, 4, 1, 1, 9, 1]), ([9, 9, 9], [1] * 6)])
def test_a_windowed_cache_keeps_its_layout_from_step_to_step(capacity, prompts, steps):
    if version_key(onnxruntime.__version__) < version_key("1.32"):
        pytest.skip("older releases have no such cache")
    attrs = {"do_rotary": 1, "local_window_size": 4, "sliding_window_cache": 1}
    model, feeds = with_open_sizes(grouped(1, prompts, **attrs), {"q": 1, "k": 1, "v": 1})
    for value in model.graph.input:
        if value.name in (*PAST, *TABLES):
            value.type.tensor_type.shape.dim[2 * (value.name in PAST)].dim_param = value.name
    tiled = fuser.fuse(model, target="fuser")
    assert [(layer.operator, layer.proof) for layer in tiled.report.layers] == [("TiledAttention", "sampled")]
    forms = [model, tiled.model, fuser.unfuse(tiled.model).model, fuser.fuse(tiled.model).model]
    batch, ends, step = len(prompts), np.array(prompts, np.int32), capacity - 3
    feeds |= {name: noise(32, 8) for name in TABLES} | {name: noise(batch, 2, capacity, 16) for name in PAST}
    for number, tokens in enumerate([max(prompts), *steps]):
        ends = ends + tokens * (number > 0) - np.arange(batch, dtype=np.int32) * (number == 1)
        feeds |= {
            name: noise(batch, tokens, 16 * heads) for name, heads in zip("qkv", (4, 2, 2), strict=True)
        }
        feeds |= {"ends": ends - 1, "total": np.array(ends.max())}
        real = np.arange(tokens) < ends[:, None]
        resident = np.arange(capacity) < (ends - np.maximum(ends - 4, 0) // step * step)[:, None]
        results = [run(form, feeds) for form in forms]
        expected, *found = ([y[real], *(x.swapaxes(1, 2)[resident] for x in rest)] for y, *rest in results)
        for each in found:
            assert_close(each, expected)
        feeds |= dict(zip(PAST, results[1][1:], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cap, causal", "static", "standard, causal, more keys"])
def test_a_node_that_releases_disagree_on_keeps_the_results_of_the_installed_one(name):
    model, feeds = NEWER[name]
    assert_close(run(fuser.fuse(model, target="fuser").model, feeds), run(model, feeds))
