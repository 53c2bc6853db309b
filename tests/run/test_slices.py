"""A model that runs in slices gives what it gives whole."""

import numpy as np
import onnx_ir as ir
import pytest

from fuser.run import slices
from fuser.run.engine import EngineError
from tests.graphs import Graph
from tests.running import run

K = 32


@pytest.fixture(autouse=True)
def every_matrix_is_large(monkeypatch):
    monkeypatch.setattr(slices, "_LARGE_BYTES", 4 * K * K)


def in_slices(case, *feeds):
    names = [y.name for y in case.model.graph.output]
    return slices.outputs_in_slices(ir.from_proto(case.model), feeds or [case.feeds], names)


def layers(g, x, count=3):
    for _ in range(count):
        gate, up = (g.MatMul(x, g.Transpose(g.normal(K, K) / 6)) for _ in range(2))
        x = g.Add(x, g.MatMul(g.Mul(g.Sigmoid(gate), up), g.constant_node(g.normal(K, K) / 6)))
    return x


def branched(g):
    x, branches = g.x(3, K), {}
    for name in ("then_branch", "else_branch"):
        body = g.body()
        branches[name] = body.graph(layers(body, x, 2))
    return g.If(g.input(np.array(True)), **branches)


def in_a_sequence(g):
    x = g.x(3, K)
    return g.Add(layers(g, x), g.SequenceAt(g.SequenceConstruct(g.Neg(x), layers(g, x, 1)), np.int64(1)))


@pytest.mark.parametrize("build", [lambda g: layers(g, g.x(3, K)), branched, in_a_sequence])
def test_the_outputs_are_the_whole_models(build):
    g = Graph()
    case = g.case(build(g))
    np.testing.assert_allclose(in_slices(case)[0][0], run(case.model, case.feeds)[0], rtol=1e-4, atol=1e-4)


def test_feeds_may_take_different_branches():
    g = Graph()
    case = g.case(branched(g))
    feeds = [case.feeds, {name: x if x.ndim else np.array(False) for name, x in case.feeds.items()}]
    for (got,), feed in zip(in_slices(case, *feeds), feeds, strict=True):
        np.testing.assert_allclose(got, run(case.model, feed)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("build", [lambda g: layers(g, g.x(3, K), 2), branched])
def test_a_slice_has_only_the_products_that_run_side_by_side(build):
    g = Graph()
    case = g.case(build(g))
    found = slices.sliced(ir.from_proto(case.model), [case.feeds], [case.model.graph.output[0].name])
    assert [sum(node.op_type == "MatMul" for node in each.nodes) for each in found] == [2, 1, 2, 1]


def test_gathering_gigabytes_is_refused():
    g = Graph()
    case = g.case(g.Gather(g.normal(2, 512, 512), g.input(np.zeros(2000, np.int64))))
    with pytest.raises(EngineError, match="gigabytes"):
        in_slices(case)
