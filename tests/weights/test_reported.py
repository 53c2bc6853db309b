"""What the report says of each weight is true of the two models."""

import numpy as np
import pytest

import fuser
from tests.weights.checking import fused, nodes, stored_bytes, tensors
from tests.weights.spellings import K, N, qdq, weight


@pytest.mark.parametrize("twice", [False, True], ids=["chains", "existing nodes"])
def test_every_tensor_and_node_that_is_named_exists(g, target, twice):
    x, table = g.x(3, K), qdq(g, axis=1)
    projections = [g.Add(g.MatMul(x, qdq(g, weight(g, n=n))), g.normal(n)) for n in (32, 16, 16)]
    tied = g.Gather(table, g.input(np.array([1, 2]))), g.MatMul(g.x(3, K), g.Transpose(table))
    model = g.case(*projections, *tied).model
    result = fuser.fuse(fuser.fuse(model).model if twice else model, target=target)
    stored = {tensor.name: tuple(tensor.dims) for tensor in tensors(result.model)}
    operators = {node.name: node.op_type for node in nodes(result.model)}
    assert len(result.report.weights) == 5
    for report in result.report.weights:
        codes, *steps = report.chain if report.status == "kept" else report.result
        assert stored[codes.name] == codes.shape
        assert [operators[step.name] for step in steps] == [step.op for step in steps] != []
    if target == "fuser":
        assert len({report.result[-1].name for report in result.report.weights[:3]}) == 1


def test_a_shared_weight_is_counted_once(g, target):
    matrix = qdq(g, weight(g, n=64))
    halves = g.Split(matrix, [48, 16], axis=1, outputs=2)
    case = g.case(*(g.MatMul(g.x(3, K), w) for w in (matrix, matrix, *halves, qdq(g))))
    result = fused(case, 5, target=target)
    reports = result.report.weights
    assert sum(report.bytes_before for report in reports) == stored_bytes(case.model)
    assert sum(report.bytes_after for report in reports) == stored_bytes(result.model)
    assert [report.shared for report in reports] == [True] * 4 + [False]
    assert reports[2].bytes_before == pytest.approx(3 * reports[3].bytes_before, abs=8)
    assert reports[4].bytes_before == K * N // 2 + 2 * N * 4 + N
