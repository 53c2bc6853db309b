"""What a run keeps, removes and reports, and that it always gives the same bytes."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

import fuser
from tests.weights.checking import assert_settled, fused, operators, stored_bytes, tensors
from tests.weights.spellings import K, N, gathered, packed, qdq, sub_mul, weight


@pytest.fixture
def layers(g):
    """Three weights that need packing, sorting, and a float zero point."""
    x, plain, shuffled, shifted = g.input(g.normal(3, K), ("rows", K)), weight(g), weight(g), weight(g)
    shifted.zeros = shifted.zeros + np.float32(0.25)
    matrices = (
        sub_mul(g, packed(g, plain.codes), plain),
        gathered(g, shuffled.codes, shuffled, g.rng.permutation(K) // 32),
        sub_mul(g, shifted.codes, shifted),
    )
    return g.case(*(g.MatMul(x, g.Transpose(matrix)) for matrix in matrices))


def test_names_and_metadata_stay(g):
    before = g.Relu(g.input(g.normal(3, K), ("rows", K)))
    y = g.MatMul(before, qdq(g))
    case = g.case(g.Sigmoid(y))
    model = case.model
    model.producer_name, model.producer_version, model.domain = "exporter", "1.2", "org.example"
    model.model_version, model.doc_string, model.graph.doc_string = 7, "a model", "a graph"
    helper.set_model_props(model, {"licence": "MIT", "語": "é"})
    model.graph.node[0].doc_string = "a node"
    model.graph.node[0].metadata_props.add(key="scope", value="encoder")

    result = fused(case).model
    for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string", "ir_version"):
        assert getattr(result, field) == getattr(model, field)
    for field in ("name", "doc_string", "input", "output"):
        assert getattr(result.graph, field) == getattr(model.graph, field)
    assert result.metadata_props == model.metadata_props
    first, middle, last = result.graph.node
    assert (first, last) == (model.graph.node[0], model.graph.node[-1])
    assert (middle.name, middle.input[0], list(middle.output)) == (y, before, [y])


def test_dead_weights_go_and_shared_ones_stay(g):
    w = weight(g)
    codes, scales = g.constant(w.codes.T, "codes"), g.constant(w.scales.T, "scales")
    y = g.MatMul(g.x(3, K), g.DequantizeLinear(codes, scales, axis=0, block_size=32))
    model = fused(g.case(y, g.Mul(g.x(2, N), scales))).model
    stored = {tensor.name: tensor.raw_data for tensor in tensors(model)}
    assert stored["scales"] == w.scales.T.tobytes()
    assert w.codes.T.tobytes() not in stored.values()


def test_an_input_that_nothing_reads_stays(g):
    g.x(2)
    case = g.case(g.MatMul(g.x(3, K), qdq(g)))
    assert fused(case).model.graph.input == case.model.graph.input


def test_the_result_passes_the_onnx_checker(layers):
    onnx.checker.check_model(fused(layers, 3).model, full_check=True)


def test_fusing_twice_changes_nothing(layers, target):
    assert_settled(fused(layers, 3, target=target), target=target)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["onnxruntime", "fuser"])
def test_bytes_are_the_same_in_another_process(layers, name, tmp_path):
    source, here, there = (tmp_path / f"{stem}.onnx" for stem in ("source", "here", "there"))
    onnx.save(layers.model, source)
    fuser.fuse(source, here, target=name)
    command = [sys.executable, "-m", "fuser", "fuse", source, there, "--target", name]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert here.read_bytes() == there.read_bytes()
    assert source.read_bytes() == layers.model.SerializeToString()


def test_an_onnx_ir_model_is_not_changed_and_gives_its_own_kind(layers):
    model = ir.from_proto(layers.model)
    before = ir.to_proto(model).SerializeToString()
    result = fuser.fuse(model)
    assert ir.to_proto(model).SerializeToString() == before
    assert isinstance(result.model, ir.Model)
    assert operators(ir.to_proto(result.model))["MatMulNBits"] == 3


def test_the_report_counts_what_the_models_hold(layers):
    result = fuser.fuse(layers.model)
    report = result.report
    assert (report.operators_before, report.operators_after) == (
        operators(layers.model),
        operators(result.model),
    )
    assert (report.bytes_before, report.bytes_after) == (
        stored_bytes(layers.model),
        stored_bytes(result.model),
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.report = None


def test_explain_gives_the_chain_with_its_shapes(g):
    w = weight(g)
    codes = g.constant(w.codes, "layer.weight")
    y = g.MatMul(g.x(3, K), g.Transpose(sub_mul(g, codes, w)))
    model = g.case(y).model
    (report,) = fuser.explain(model).weights
    assert report == fuser.fuse(model).report.weights[0]
    assert (report.name, report.node, report.consumer) == ("layer.weight", y, "MatMul")
    assert (report.k, report.n, report.bits, report.block_size, report.zero_point) == (K, N, 4, 32, "integer")
    assert [(step.op, step.shape) for step in report.chain] == [
        ("Initializer", (N, K)),
        *((op, (N, 2, 32)) for op in ("Reshape", "Cast", "Sub", "Mul")),
        ("Reshape", (N, K)),
        ("Transpose", (K, N)),
        ("MatMul", (3, N)),
    ]
    assert report.result[-1].op == "MatMulNBits"
    assert report.bytes_after == N * K // 2 + w.scales.nbytes + N


def test_progress_runs_to_its_total(layers):
    calls = []
    fuser.fuse(layers.model, progress=lambda done, total: calls.append((done, total)))
    assert calls == sorted(calls)
    assert calls[-1][0] == calls[-1][1] > 0
