"""Every stored tensor is counted once, under the kind that its readers give it."""

from dataclasses import astuple

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import fuser
from fuser.report.explanation import render_explanation
from fuser.results.report import Storage
from tests.models.exports import export
from tests.report.test_terminal import words
from tests.weights.checking import stored_bytes
from tests.weights.spellings import K, N, qdq, weight

MATRIX = 4 * K * N


def account(case, **options):
    result = fuser.fuse(case.model, **options)
    assert sum(astuple(result.report.storage)) == result.report.bytes_after == stored_bytes(result.model)
    return result.report


def readers(report):
    return {matrix.name: matrix.readers for matrix in report.matrices}


def test_a_tied_table_counts_once_and_names_both_readers(g, target):
    table = g.constant(g.normal(N, K), "table")
    hidden = g.MatMul(g.Gather(table, g.input(np.array([1, 2]))), qdq(g, weight(g, n=K)))
    report = account(g.case(g.MatMul(g.Add(hidden, g.normal(K)), g.Transpose(table))), target=target)
    assert readers(report) == {"table": ("Gather", "MatMul")}
    assert report.storage == Storage(report.weights[0].bytes_after, MATRIX, 0, 4 * K)


def test_branches_and_loops_are_counted(g):
    x, outer = g.x(3, K), g.constant(g.normal(K, N), "outer")
    first, second, body = g.body(), g.body(), g.body()
    own = first.Add(first.MatMul(x, first.constant(first.normal(K, N), "inner")), first.MatMul(x, outer))
    chosen = g.If(
        g.input(True), then_branch=first.graph(own), else_branch=second.graph(second.MatMul(x, outer))
    )
    _, going, carried = body.declare(np.int64, []), body.declare(bool, []), body.declare(np.float32, [K, N])
    steps = body.graph(body.Identity(going), body.Identity(carried), body.Gemm(x, carried))
    _, products = g.Loop(np.int64(2), "", g.constant(g.normal(K, N), "carried"), body=steps, outputs=2)
    report = account(g.case(chosen, products))
    assert readers(report) == {"outer": ("MatMul",), "inner": ("MatMul",), "carried": ("Gemm",)}
    assert report.storage.float == 3 * MATRIX


def test_functions_are_counted_and_looked_into(g):
    body = g.body()
    x, given = body.declare(np.float32, None), body.declare(np.float32, None)
    y = body.Add(body.MatMul(x, body.Transpose(given)), body.Gemm(x, body.constant(body.normal(K, N), "own")))
    linear, x = g.function("Linear", body, y), g.x(3, K)
    report = account(g.case(*(linear(x, g.constant(g.normal(N, K), name)) for name in "ab")))
    assert readers(report) == {"a": ("MatMul",), "b": ("MatMul",), "own": ("Gemm",)}
    assert report.storage == Storage(float=3 * MATRIX)


def test_a_matrix_that_a_function_takes_as_an_attribute(g):
    body = g.body()
    constant = helper.make_node("Constant", [], ["w"])
    constant.attribute.append(helper.make_attribute_ref("value", onnx.AttributeProto.TENSOR))
    constant.attribute[0].ref_attr_name = "matrix"
    body.nodes.append(constant)
    linear = g.function("Linear", body, body.MatMul(body.declare(np.float32, None), "w"))
    g.functions[0].attribute.append("matrix")
    report = account(g.case(linear(g.x(3, K), matrix=numpy_helper.from_array(g.normal(K, N)))))
    assert [matrix.readers for matrix in report.matrices] == [("MatMul",)]


def test_operators_that_keep_their_floats_to_themselves(g):
    lstm = g.LSTM(g.x(2, 1, K), g.normal(1, 32, K), g.normal(1, 32, 8), hidden_size=8)
    report = account(g.case(lstm, g.Custom(g.x(3), np.arange(99, dtype=np.uint8), domain="other")))
    assert report.storage == Storage(in_operators=report.bytes_after)
    assert all(matrix.in_operator for matrix in report.matrices)
    assert "inside operators that stay as they are: Custom, LSTM" in words(render_explanation(report))


def test_a_chain_that_is_left_is_low_bit_with_its_scales(g):
    report = account(g.case(g.MatMul(g.x(3, K), g.Tanh(qdq(g)))))
    assert report.count("left") == 1
    assert (report.storage, report.matrices) == (Storage(low_bit=report.bytes_after), ())


def test_the_correction_beside_a_fused_node_is_no_float_matrix(shared_models):
    report = fuser.explain(shared_models / "exports" / "ort_qop_hqq.onnx")
    assert report.operators_after["MatMul"] > 1
    assert [matrix.readers for matrix in report.matrices] == [("Gather",)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["optimum_llama", "optimum_whisper_merged", "optimum_gpt2"])
def test_a_float_export_is_nearly_all_float_matrices(name, target):
    report = fuser.explain(export(name), target=target)
    assert sum(astuple(report.storage)) == report.bytes_after
    assert report.storage.float == sum(matrix.bytes for matrix in report.matrices) > 0.9 * report.bytes_after
    assert str(report).startswith("A float model")
    assert any("--quantize int8" in note for note in report.notes)
