"""What must hold after any fusion, judged by onnxruntime running the original with optimization off."""

import math
from collections import Counter

import onnx
import onnxruntime as ort
import pytest
from packaging.version import Version

import fuser
from tests.running import assert_close, run

OLDEST_ONNXRUNTIME = "1.24"
FUSED_OPERATORS = (
    "MatMulNBits",
    "GatherBlockQuantized",
    "TiledMatMulNBits",
    "TiledGather",
    "TiledStackMatMul",
)
FLOATS = (
    onnx.TensorProto.FLOAT,
    onnx.TensorProto.FLOAT16,
    onnx.TensorProto.BFLOAT16,
    onnx.TensorProto.DOUBLE,
)


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def nodes(model):
    return [node for root in (model.graph, *model.functions) for graph in graphs(root) for node in graph.node]


def operators(model):
    return Counter(node.op_type for node in nodes(model))


def tensors(model):
    constants = [a.t for node in nodes(model) for a in node.attribute if a.HasField("t")]
    return constants + [tensor for graph in graphs(model.graph) for tensor in graph.initializer]


def stored_bytes(model):
    return sum(len(tensor.raw_data) for tensor in tensors(model))


def unread(model):
    """Names of the initializers and nodes that nothing reads."""
    every = list(graphs(model.graph))
    read = {name for node in nodes(model) for name in node.input}
    read |= {value.name for graph in every for value in (*graph.input, *graph.output)}
    dead = {tensor.name for graph in every for tensor in graph.initializer if tensor.name not in read}
    return dead | {node.name for graph in every for node in graph.node if read.isdisjoint(node.output)}


def preserved(case, *, tolerance=None, needs=None, **options):
    """Fuse, whatever comes of it: the results are the original's, and no weight has become float.

    `needs` is the release of onnxruntime that the result needs, if that is newer than the oldest supported.
    """
    expected = run(case.model, case.feeds)
    original = case.model.SerializeToString()
    result = fuser.fuse(case.model, **options)
    model, report = result.model, result.report
    assert case.model.SerializeToString() == original, "the model passed in was changed"
    runtime, _, asked = (report.runtime_version or "").rpartition(" ")
    is_newer = runtime == "onnxruntime" and Version(asked) > Version(OLDEST_ONNXRUNTIME)
    assert (asked if is_newer else None) == needs
    too_old = needs is not None and Version(ort.__version__) < Version(needs)
    assert any("may refuse or miscompute" in note for note in report.notes) == too_old
    if too_old:
        pytest.skip(f"it needs onnxruntime {needs}")

    assert_close(run(model, case.feeds), expected, tolerance)
    if not report.count("left"):
        # As deployed too. onnxruntime would fuse some chains that were left, with int8 activations.
        assert_close(run(model, case.feeds, optimize=True), expected, tolerance)

    old = {tensor.raw_data for tensor in tensors(case.model)}
    new = [tensor for tensor in tensors(model) if tensor.data_type in FLOATS and tensor.raw_data not in old]
    codes = sum(weight.k * weight.n for weight in report.weights if weight.status != "left")
    assert sum(math.prod(tensor.dims) for tensor in new) <= codes / 3, "a weight was folded to float"
    assert unread(model) <= unread(case.model)
    assert [value.name for value in model.graph.output] == [value.name for value in case.model.graph.output]
    return result


def outcomes(case, **options):
    """As `preserved`. Gives each weight's status, or its reason's code if it was left."""
    weights = preserved(case, **options).report.weights
    return [weight.reason.code if weight.reason else weight.status for weight in weights]


def fused(case, count=1, **options):
    """As `preserved`, and each of the model's `count` weights is fused."""
    result = preserved(case, **options)
    assert [weight.reason or weight.status for weight in result.report.weights] == ["fused"] * count
    assert all(weight.proof for weight in result.report.weights)
    found = operators(result.model)
    assert any(found[op] for op in FUSED_OPERATORS)
    assert not found["DequantizeLinear"]
    return result


def left(case, *codes, **options):
    """The model's one weight is left as it was, for one of the reasons `codes`. Gives the reason."""
    result = preserved(case, **options)
    (weight,) = result.report.weights
    assert weight.status == "left"
    assert weight.reason.code in codes, weight.reason
    assert weight.reason.node
    assert weight.reason.message
    assert weight.reason.advice
    assert operators(result.model) == operators(case.model)
    return weight.reason


def assert_settled(result, **options):
    """Fusing a result again changes nothing."""
    again = fuser.fuse(result.model, **options)
    assert again.report.count("fused") == again.report.count("rewritten") == 0
    assert again.model.SerializeToString() == result.model.SerializeToString()
