"""Forms that some runtime gets wrong are written in another way, with the same results."""

import numpy as np
import pytest

import fuser
from fuser.targets import load_profile
from tests.graphs import Graph
from tests.targets.builders import error, form, one_node, ops, weights
from tests.weights.checking import assert_settled, fused, preserved
from tests.weights.spellings import K, N, blocked, qdq, sub_mul, weight


def embedding(g, w):
    return g.Gather(blocked(g, w.codes, w), g.input(np.arange(N)))


def blocks(model):
    return [packed.blocks for packed in weights(model)]


@pytest.mark.parametrize("target", ["onnxruntime", "cuda", "webgpu", "openvino"])
@pytest.mark.parametrize(("k", "block"), [(16, 16), (48, 16), (40, 16), (96, 32), (576, 64), (48, 48)])
def test_an_embedding_with_zero_points_gets_an_even_number_of_blocks(k, block, target):
    g = Graph()
    result = fused(g.case(embedding(g, weight(g, k=k, block=block))), target=target)
    assert blocks(result.model)[0] % 2 == 0
    assert_settled(result, target=target)


def test_a_padded_embedding_needs_no_newer_release():
    g = Graph()
    case = g.case(embedding(g, weight(g, k=48, block=16)))
    old, new = fused(case), fuser.fuse(case.model, runtime_version="1.27")
    assert (blocks(old.model), old.report.runtime_version) == ([4], "onnxruntime 1.23")
    assert "inputs padded with zeros to 64" in old.report.weights[0].moves
    assert (blocks(new.model), new.report.runtime_version) == ([3], "onnxruntime 1.27")


@pytest.mark.parametrize("options", [{}, {"accuracy": "int8", "tolerance": 2e-2}], ids=str)
def test_a_tied_head_is_padded_with_its_embedding(options):
    g = Graph()
    w = weight(g, k=48, block=16)
    table = blocked(g, w.codes, w)
    case = g.case(g.Gather(table, g.input(np.arange(N))), g.MatMul(g.x(3, 48), g.Transpose(table)))
    model = fused(case, 2, **options).model
    assert blocks(model) == [4, 4]
    assert len({packed.scales for packed in weights(model)}) == 1


@pytest.mark.parametrize("fraction", [0, 0.3], ids=["integer zero points", "corrected"])
@pytest.mark.parametrize("lookup", [False, True])
@pytest.mark.parametrize(("k", "block"), [(48, 16), (80, 80)])
def test_padding_keeps_a_correction_in_its_place(k, block, lookup, fraction):
    g = Graph()
    w = weight(g, k=k, block=block)
    w.zeros = w.zeros + np.float32(fraction)
    table = sub_mul(g, w.codes, w)
    y = g.Gather(table, g.input(np.arange(N))) if lookup else g.MatMul(g.x(3, k), g.Transpose(table))
    assert blocks(fused(g.case(y), target="webgpu" if lookup else "directml").model)[0] % 2 == 0


@pytest.mark.parametrize(("op", "target"), [("gather", "onnxruntime"), ("matmul", "directml")])
def test_an_existing_node_with_odd_blocks_is_rewritten(op, target):
    built = one_node(op=op, zero_point="packed", block_size=16)
    result = fuser.fuse(built.model(), target=target)
    assert (result.report.count("rewritten"), blocks(result.model)) == (1, [4])
    assert error(result.model, built) < 1e-5


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("declared", [..., None], ids=["known rank", "unknown rank"])
@pytest.mark.parametrize("existing", [False, True])
@pytest.mark.parametrize("target", ["webgpu", "directml"])
def test_a_scalar_index_and_a_bare_vector_get_an_axis(target, existing, declared, opset):
    g = Graph(opset)
    w = weight(g)
    table = sub_mul(g, w.codes, w)
    if target == "webgpu":
        case = g.case(g.Gather(table, g.input(np.array(7), declared)))
    else:
        case = g.case(g.MatMul(g.input(g.normal(K), declared), g.Transpose(table)))
    if existing:
        case.model = fuser.fuse(case.model).model
    result = preserved(case, target=target)
    assert ops(result.model)[::2] == ["Unsqueeze", "Squeeze"]
    assert_settled(result, target=target)


def test_indices_that_have_an_axis_get_no_other():
    g = Graph()
    assert len(ops(fused(g.case(embedding(g, weight(g))), target="webgpu").model)) == 1


@pytest.mark.parametrize("variable", [(), ("scales",)])
def test_empty_inputs_at_the_end_are_dropped(variable):
    built = one_node(zero_point="packed", rank=1, variable=variable)
    built.nodes[0].input.extend(["", ""])
    model = fuser.fuse(built.model(), target="migraphx").model
    assert list(model.graph.node[0].input) == ["x0", "b0", "scales0", "zero_points0"]


def test_cuda_gets_neither_a_bias_nor_two_bits():
    g = Graph()
    w = weight(g, bits=2)
    products = g.MatMul(g.x(3, K), g.Transpose(sub_mul(g, w.codes, w))), g.MatMul(g.x(3, K), qdq(g))
    model = fused(g.case(*(g.Add(y, g.normal(N)) for y in products)), 2, target="cuda").model
    assert [(packed.form.bits, packed.form.bias) for packed in weights(model)] == [(4, False)] * 2
    assert "gives wrong results" in load_profile("cuda").rejects(form(bits=2))
