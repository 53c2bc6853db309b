"""onnxruntime's MoE and QMoE, read and written, and the standard form that stands in for them."""

from functools import reduce

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from msgspec.structs import replace
from onnx import numpy_helper

import fuser
from fuser.formats import pack_bits
from fuser.targets.profile_files import load_profile, to_toml
from fuser.targets.versions import installed_release, is_newer
from tests.graphs import Graph
from tests.running import assert_close, run
from tests.weights.checking import operators

COUNT, WIDTH, INNER, ROWS = 5, 64, 96, 9
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = {**SWIGLU, "swiglu_limit": 0.75, "activation_alpha": 1.702, "activation_beta": 1.0}
# The CPU kernels of some widths round their activations.
ROUNDED = 4e-2


def needs(release):
    if is_newer(release, installed_release()):
        pytest.skip(f"it takes onnxruntime {release}, and {ort.__version__} is installed")


def block(bits=0, *, zeros=False, bias=True, weighted=False, dtype=np.float32, width=WIDTH, **attributes):
    """Its logits are whole numbers, so most rows have a tie, and the first expert is idle."""
    g = Graph()
    attributes = {"k": 2, "normalize_routing_weights": 1, **(attributes or SWIGLU)}
    size, kind = attributes.get("block_size"), attributes.get("quant_type")

    def stack(n, k):
        added = g.normal(COUNT, n, dtype=dtype) if bias else None
        if not bits:
            return (g.normal(COUNT, n, k) / k**0.5).astype(dtype), added
        shape = (COUNT, n, k // size) if size else (COUNT, n)
        scales = (g.rng.uniform(1, 4, shape) / k**0.5 / 2**bits).astype(dtype)
        if kind:
            scales = scales.astype(ml_dtypes.float8_e8m0fnu if kind == "fp4" else ml_dtypes.float8_e4m3fn)
        points = pack_bits(g.rng.integers(0, 2**bits, shape, np.uint8), bits) if zeros else None
        return g.rng.integers(0, 256, (COUNT, n, k * bits // 8), np.uint8), scales, added, points

    first = stack(INNER * (2 if attributes.get("swiglu_fusion") else 1), width)
    second = stack(width, INNER)
    logits = g.rng.integers(-1, 3, (ROWS, COUNT)).astype(dtype)
    logits[:, 0] = -9
    inputs = [g.input(g.normal(3, 3, width, dtype=dtype), ["batch", "tokens", width])]
    inputs.append(g.input(logits, ["rows", COUNT]))
    if bits:
        inputs += [*first[:3], *second[:3], None, None, None, first[3], second[3], None]
        inputs.append(g.input(g.normal(ROWS, COUNT), ["rows", COUNT]) if weighted else None)
        inputs += [g.rng.uniform(1, 2, COUNT).astype(np.float32) for _ in range(2 * bool(kind))]
        y = g.QMoE(*inputs, domain="com.microsoft", expert_weight_bits=bits, **attributes)
    else:
        y = g.MoE(*inputs, *first, *second, domain="com.microsoft", **attributes)
    return g.case(g.cast(y, dtype))


def node_of(case):
    return next(node for node in case.model.graph.node if "MoE" in node.op_type)


def stored(case, place):
    return next(x for x in case.model.graph.initializer if x.name == node_of(case).input[place])


def assert_same(model, case, tolerance=None):
    assert_close(run(model, case.feeds), run(case.model, case.feeds), tolerance)
    empty = {name: array[:0] for name, array in case.feeds.items()}
    assert run(model, empty)[0].shape == (
        0,
        3,
        stored(case, 5 if "Q" in node_of(case).op_type else 4).dims[1],
    )


FORMS = {
    "floats": ("1.24", None, {}),
    "floats, not normalized": ("1.24", None, {**CLAMPED, "normalize_routing_weights": 0, "k": 3}),
    "relu": ("1.24", None, {"activation_type": "relu", "bias": False}),
    "gelu": ("1.26", None, {"bits": 4, "activation_type": "gelu"}),
    "columns": ("1.24", None, {"bits": 8, "zeros": True, "width": 40}),
    "columns of 4 bits": ("1.24", None, {"bits": 4, "zeros": True}),
    "always normalized": ("1.24", None, {"bits": 4, **SWIGLU, "normalize_routing_weights": 0}),
    "float16": ("1.24", None, {"bits": 4, "dtype": np.float16, **SWIGLU, "block_size": 32}),
    "8 bits": ("1.24", ROUNDED, {"bits": 8, **SWIGLU, "block_size": 16}),
    "2 bits": ("1.28", ROUNDED, {"bits": 2, "zeros": True, **SWIGLU, "block_size": 32}),
    "weighted": ("1.26", None, {"bits": 4, "weighted": True}),
    "weighted as given": (
        "1.26",
        None,
        {"bits": 4, "weighted": True, **SWIGLU, "normalize_routing_weights": 0},
    ),
    "blocks": ("1.24", None, {"bits": 4, "zeros": True, **CLAMPED, "block_size": 32}),
}
SHARED = {**SWIGLU, "dtype": np.float16, "normalize_routing_weights": 0}
FORMS |= {
    "mxfp4": (
        "1.32",
        None,
        {**SHARED, "bits": 4, "quant_type": "fp4", "block_size": 32, "weights_prepacked": 1},
    ),
    "nvfp4": (
        "1.32",
        None,
        {**SHARED, "bits": 4, "quant_type": "nvfp4", "block_size": 16, "weights_prepacked": 1},
    ),
    "3 bits": ("1.32", None, {**SHARED, "bits": 3, "block_size": 32, "weights_prepacked": 0}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_the_cpu_becomes_our_node_or_standard_ones(form, native):
    release, tolerance, settings = FORMS[form]
    needs(release)
    case = block(**settings)
    result = fuser.fuse(case.model, target="fuser")
    assert operators(result.model)["Experts"] == 1
    assert [(x.status, x.operator) for x in result.report.layers if x.kind == "experts"] == [
        ("rewritten", "Experts")
    ]
    assert [x.status for x in result.report.weights if x.proof] == ["rewritten"] * 2 * ("bits" in settings)
    assert_same(result.model, case, tolerance)
    plain = fuser.unfuse(case.model).model
    assert {node.domain for node in plain.graph.node} == {""}
    assert_same(plain, case, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("fusion", [0, 2])
def test_a_gate_that_the_cpu_lacks_is_read_by_its_description(fusion, target):
    interleaved, case = block(), block()
    for feeds in (interleaved.feeds, case.feeds):  # Only the CPU takes the last of equal experts.
        logits = list(feeds.values())[1]
        logits += np.arange(COUNT, dtype=np.float32) / 8
    node = node_of(case)
    next(x for x in node.attribute if x.name == "swiglu_fusion").i = fusion
    for place in (2, 3):
        tensor = stored(case, place)
        pairs = np.frombuffer(tensor.raw_data, np.float32).reshape(COUNT, INNER, 2, -1)
        tensor.raw_data = (pairs.swapaxes(1, 2) if fusion else pairs[:, :, 0]).tobytes()
        if not fusion:
            tensor.dims[1] = INNER
            up = case.model.graph.initializer.add()
            up.CopyFrom(tensor)
            up.name, up.raw_data = f"up{place}", pairs[:, :, 1].tobytes()
            node.input.append(up.name)
    assert_same(fuser.fuse(case.model, target=target).model, interleaved)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({**SWIGLU, "use_sparse_mixer": 1}, "sparse mixer"),
        ({"bits": 4, **SWIGLU, "weights_prepacked": 1}, "prepacked"),
        ({"bits": 4, **SWIGLU, "swiglu_fusion": 2}, "prepacked"),
        ({"activation_type": "identity"}, "'identity'"),
        ({**SWIGLU, "swiglu_limit": 7}, "wrong type"),
        ({**SWIGLU, "k": COUNT + 1}, "do not fit"),
        ({**SWIGLU, "swiglu_limit_after_activation": 1}, "not covered"),
    ],
)
def test_what_is_not_covered_stays_with_a_reason(settings, words):
    case = block(**settings)
    result = fuser.fuse(case.model, target="fuser")
    (layer,) = result.report.layers
    assert (layer.status, layer.operator) == ("kept", node_of(case).op_type)
    assert words in layer.reason.message
    assert operators(fuser.unfuse(case.model).model) == operators(case.model)


def test_skip_keeps_the_node():
    case = block(4)
    assert operators(fuser.fuse(case.model, target="fuser", skip="experts").model) == operators(case.model)


@pytest.mark.parametrize(
    ("settings", "release", "written"),
    [
        ({}, None, {"Gemm": 2 * COUNT, "MoE": 0}),
        ({"dtype": np.float16}, None, {"Gemm": 2 * COUNT}),
        ({"bits": 4, "zeros": True, **CLAMPED, "block_size": 32}, "1.31", {"QMoE": 1}),
        (
            {"bits": 4, "zeros": True, **CLAMPED, "block_size": 32},
            None,
            {"MatMulNBits": 2 * COUNT, "QMoE": 0},
        ),
        ({"bits": 8}, "1.31", {"MatMulNBits": 2 * COUNT}),
    ],
)
def test_our_node_is_written_for_the_stock_runtime(settings, release, written):
    needs(release)
    case = block(**settings)
    ours = fuser.fuse(case.model, target="fuser").model
    model = fuser.fuse(ours, runtime_version=release).model
    assert {name: operators(model)[name] for name in written} == written
    assert_same(model, case)


@pytest.fixture
def fast_moe(tmp_path):
    """The stock profile, for a machine on which MoE is the faster form."""
    shipped = load_profile("onnxruntime")
    costs = {**shipped.operators, "MoE": replace(shipped.operators["MoE"], cost=0.5)}
    (path := tmp_path / "fast.toml").write_text(to_toml(replace(shipped, operators=costs)))
    return path


@pytest.mark.parametrize("settings", [{}, {"activation_type": "silu", "bias": False}])
def test_moe_is_written_where_it_is_faster(settings, fast_moe):
    case = block(**settings)
    model = fuser.fuse(fuser.fuse(case.model, target="fuser").model, target=fast_moe).model
    assert operators(model)["MoE"] == 1
    assert_same(model, case)


@pytest.mark.slow
def test_a_runtime_without_a_form_gets_every_expert_on_every_row():
    case = block(4, **SWIGLU, block_size=32)
    assert operators(fuser.fuse(case.model, target="cuda").model) == operators(case.model)
    model = fuser.fuse(fuser.fuse(case.model, target="fuser").model, target="cuda").model
    assert "ai.fuser" not in {node.domain for node in model.graph.node}
    assert_same(model, case)


@pytest.mark.slow
def test_a_stock_qmoe_stays_and_gets_its_accuracy():
    needs("1.31")
    case = block(4, **SWIGLU, block_size=32)
    assert fuser.fuse(case.model).model.graph.node[0] == node_of(case)
    result = fuser.fuse(case.model, accuracy="int8", check=True, inputs=case.feeds)
    assert {x.name: x.i for x in result.model.graph.node[0].attribute}["accuracy_level"] == 4
    assert result.report.runtime_version == "onnxruntime 1.31"
    older = fuser.fuse(case.model, accuracy="int8", runtime_version="1.24", check=True, inputs=case.feeds)
    assert operators(older.model)["MatMulNBits"] == 2 * COUNT


@pytest.mark.slow
def test_the_check_allows_for_a_qmoe_that_always_rounds(target):
    case = block(8, **SWIGLU, block_size=32)
    assert fuser.fuse(case.model, target=target, check=True, inputs=case.feeds).verification.passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantize", "bits", "error", "is_ours"), [("int4", 4, 0.1, False), ("int8", 8, 0.01, True)]
)
def test_float_experts_are_quantized_and_checked(quantize, bits, error, is_ours, target, native):
    case = block()
    model = fuser.fuse(case.model, target="fuser").model if is_ours else case.model
    result = fuser.fuse(model, target=target, quantize=quantize, check=True, inputs=case.feeds)
    assert result.verification.passed
    weights = result.report.weights
    assert [(x.status, x.from_float, x.bits) for x in weights] == [("fused", "quantized", bits)] * (
        2 + is_ours
    )
    assert all(0 < x.error < error and x.bytes_after < x.bytes_before * bits / 24 for x in weights)
    assert result.report.storage.float == 0
    assert_same(result.model, case, 4 * error)


def test_float_experts_count_as_floats_that_could_be_quantized(target):
    report = fuser.fuse(block().model, target=target).report
    assert (report.storage.float, report.storage.in_operators) == (4 * 3 * COUNT * WIDTH * INNER, 0)
    assert any("--quantize int4" in each.options for each in report.suggestions)


def test_the_stacks_of_our_node_are_kept_in_a_second_run():
    first = fuser.fuse(block(4, **SWIGLU, block_size=32).model, target="fuser")
    second = fuser.fuse(first.model, target="fuser")
    assert second.model.graph == first.model.graph
    assert [(x.status, x.bits, x.n) for x in second.report.weights] == [
        ("kept", 4, COUNT * n) for n in (INNER, INNER, WIDTH)
    ]
    assert second.report.storage.low_bit == sum(x.bytes_after for x in second.report.weights)


def spelled(g, *, gathered):
    """Sixteen experts with biases, which are enough for a table that `--quantize` could take."""
    count, x = 16, g.input(g.normal(ROWS, WIDTH), ["rows", WIDTH])
    scores, ids = g.TopK(g.MatMul(x, g.normal(WIDTH, count)), np.array([2]), outputs=2)
    weights, shapes = g.Softmax(scores), ((WIDTH, INNER), (INNER, WIDTH))
    first, second = ((g.normal(count, k, n) / k**0.5, g.normal(count, n)) for k, n in shapes)

    def picked(rows, stack, biases):
        return g.Add(g.MatMul(rows, g.Gather(stack, ids)), g.Unsqueeze(g.Gather(biases, ids), np.array([2])))

    def masked(index):
        inner = g.Relu(g.Add(g.MatMul(x, first[0][index]), first[1][index]))
        share = g.ReduceSum(g.Mul(weights, g.cast(g.Equal(ids, np.array(index)), np.float32)), np.array([1]))
        return g.Mul(g.Add(g.MatMul(inner, second[0][index]), second[1][index]), share)

    if not gathered:
        return g.case(reduce(g.Add, map(masked, range(count))))
    y = picked(g.Relu(picked(g.Unsqueeze(x, np.array([1, 2])), *first)), *second)
    return g.case(g.ReduceSum(g.Mul(y, g.Unsqueeze(weights, np.array([2, 3]))), np.array([1, 2]), keepdims=0))


@pytest.mark.slow
@pytest.mark.parametrize(("gathered", "target"), [(False, "onnxruntime"), (True, "fuser")])
def test_quantizing_leaves_the_router_and_the_biases_and_still_finds_the_block(g, gathered, target, native):
    case = spelled(g, gathered=gathered)
    result = fuser.fuse(case.model, target=target, quantize="int8", check=True)
    assert [(x.kind, x.status) for x in result.report.layers] == [("experts", "fused")]
    assert [x.shape for x in result.report.matrices] == [(WIDTH, 16)]
    assert {x.consumer for x in result.report.weights} == {"MatMul"}
    assert_close(run(result.model, case.feeds), run(case.model, case.feeds), 0.02)


def test_a_moe_that_would_clear_its_input_is_written_so_that_it_does_not(fast_moe):
    case = block(**SWIGLU, normalize_routing_weights=0)
    model = fuser.fuse(case.model, target=fast_moe, runtime_version="1.24").model
    (node,) = (x for x in model.graph.node if x.op_type == "MoE")
    assert {x.name: x.i for x in node.attribute}["normalize_routing_weights"] == 1
    assert_same(model, case)


@pytest.mark.parametrize(("low", "routers"), [(-1e4, 1), (-1.0, 2)])
def test_a_router_that_has_chosen_already_does_not_choose_again(g, low, routers, native):
    x = g.input(g.normal(ROWS, WIDTH), ["rows", WIDTH])
    scores = g.Sigmoid(g.MatMul(x, g.normal(WIDTH, COUNT) / 8))
    _, ids = g.TopK(g.Add(scores, g.normal(COUNT)), np.array([2]), outputs=2)
    logits = g.Log(g.Clip(g.GatherElements(scores, ids, axis=1), np.float32(1e-30)))
    others = g.ConstantOfShape(g.Shape(scores), value=numpy_helper.from_array(np.float32([low])))
    inputs = x, g.ScatterElements(others, ids, logits, axis=1), g.normal(COUNT, INNER, WIDTH), None
    y = g.MoE(*inputs, g.normal(COUNT, WIDTH, INNER), domain="com.microsoft", k=2)
    case = g.case(y)
    result = fuser.fuse(case.model, target="fuser")
    assert (operators(result.model)["TopK"], operators(result.model)["Experts"]) == (routers, 1)
    assert [each.status for each in result.report.layers] == ["rewritten"]
    assert_close(run(result.model, case.feeds), run(case.model, case.feeds))


@pytest.mark.slow
def test_products_for_each_expert_are_kept_in_a_second_run():
    first = fuser.fuse(block(4, **CLAMPED, block_size=32).model, runtime_version="1.24")
    second = fuser.fuse(first.model)
    assert operators(first.model)["QuickGelu"] == 1
    assert operators(second.model) == operators(first.model)
    assert {each.status for each in second.report.layers} == {"kept"}


def test_keep_float_leaves_a_whole_block_float(target):
    case = block()
    report = fuser.explain(case.model, target=target, quantize="int8", keep_float=node_of(case).input[4])
    assert not report.weights
    assert any("left 2 weights float: --keep-float" in note for note in report.notes)
