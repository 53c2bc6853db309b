"""Weights with several readers stay stored once, and existing nodes are written as the report says."""

import numpy as np
import pytest

import fuser
from matchers.graph.constants import origin
from tests.graphs import Graph
from tests.running import assert_close, native_library, run
from tests.targets.builders import error, one_node, ops, weights
from tests.weights.checking import assert_settled


def chain(g, n=24, k=64, dtype=np.float32):
    """A symmetric 4-bit weight [n, k] in groups of 32."""
    codes = g.cast(g.rng.integers(-8, 8, (n, k), dtype=np.int8), dtype)
    return g.Mul(codes, g.Gather(g.normal(n, 2, dtype=dtype), np.arange(k) // 32, axis=1))


def tied(k=64, scaled=False):
    g = Graph()
    weight = chain(g, k=k)
    logits = g.MatMul(g.x(3, k), g.Transpose(weight))
    rows = g.Gather(weight, g.input(np.array([0, 5, -1])))
    return g.case(g.Mul(logits, np.float32(0.125)) if scaled else logits, rows)


def stored_once(case, model, tolerance=None, **options):
    if options.get("target") == "fuser":
        native_library()
    result = fuser.fuse(model, **options)
    assert len(weights(result.model)) == 2
    assert len({origin(packed.b) for packed in weights(result.model)}) == 1
    assert_close(run(result.model, case.feeds), run(case.model, case.feeds), tolerance)
    assert_settled(result, **options)
    return result.model


@pytest.mark.parametrize("target", ["onnxruntime", "fuser", "cuda", "webgpu"])
@pytest.mark.parametrize(("k", "scaled"), [(64, False), (64, True), (56, False)])
def test_a_tied_weight_is_stored_once(k, scaled, target):
    case = tied(k, scaled)
    stored_once(case, case.model, target=target)


@pytest.mark.parametrize("options", [{"accuracy": "int8"}, {"target": "fuser"}, {"target": "cuda"}])
@pytest.mark.parametrize(("k", "scaled"), [(64, False), (64, True), (56, False)])
def test_tied_nodes_are_rewritten_together(k, scaled, options):
    case = tied(k, scaled)
    stored_once(case, fuser.fuse(case.model).model, 2e-2 if "accuracy" in options else None, **options)


def test_a_joint_int16_node_returns_to_stock():
    native_library()
    g = Graph()
    x = g.x(3, 64)
    products = [g.MatMul(x, g.Transpose(chain(g, n))) for n in (24, 5)]
    case = g.case(g.Add(products[0], g.normal(24)), products[1])
    joint = fuser.fuse(case.model, target="fuser", accuracy="int16").model
    assert ops(joint) == ["TiledMatMulNBits"]
    result = fuser.fuse(joint)
    assert ops(result.model) == ["MatMulNBits"] * 2
    assert all("int16" in weight.warnings[0] for weight in result.report.weights)
    assert_close(run(result.model, case.feeds), run(case.model, case.feeds))


@pytest.mark.parametrize("variable", [(), ("scales",)])
@pytest.mark.parametrize("level", [2, 3])
def test_exact_takes_away_a_16_bit_level(level, variable):
    def levels(model):
        return [a.i for node in model.graph.node for a in node.attribute if a.name == "accuracy_level"]

    model = one_node(variable=variable).model()
    attribute = model.graph.node[0].attribute.add()
    attribute.name, attribute.type, attribute.i = "accuracy_level", attribute.INT, level
    assert levels(fuser.fuse(model).model) == [level]
    result = fuser.fuse(model, accuracy="exact")
    assert levels(result.model) == []
    assert_settled(result, accuracy="exact")


def test_scales_stay_constant_when_their_rank_is_mended():
    # Opset 10 rules out repacking. At level 4, scales behind a Reshape would give zeros.
    built = one_node(accuracy="int8")
    built.constants["scales0"] = built.constants["scales0"][..., None]
    result = fuser.fuse(built.model(opset=10))
    assert ops(result.model) == ["MatMulNBits"]
    assert error(result.model, built) < 2e-2


@pytest.mark.parametrize("optimize", [False, True])
def test_int8_in_float16_survives_between_float32_operators(optimize):
    g = Graph()
    weight, x, two = g.Transpose(chain(g, dtype=np.float16)), g.x(3, 64, dtype=np.float16), np.float16(2)
    products = [g.MatMul(step(x, two), weight) for step in (g.Mul, g.Add)]
    case = g.case(*(g.Add(product, g.x(3, 24, dtype=np.float16)) for product in products))
    model = fuser.fuse(case.model, accuracy="int8").model
    assert [packed.form.accuracy for packed in weights(model)] == ["int8"] * 2
    assert_close(run(model, case.feeds, optimize=optimize), run(case.model, case.feeds), 2e-2)
