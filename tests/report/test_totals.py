"""Tied heads, branches, folders, stacks and joined products count once in each total, and in its parts."""

from pathlib import Path

import pytest

import fuser
from fuser.report import grouping, loss
from tests.report import samples
from tests.report.totals import assert_totals_add_up

MODELS = Path(__file__).parents[2] / "onnx_models"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("layers/optimum_whisper_merged.onnx", "onnxruntime"),
        ("pairs/mobius_t5", "fuser"),
        ("hybrids/mobius_qwen3_moe/model.onnx", "fuser"),
        ("hybrids/builder_lfm2_moe/model.onnx", "fuser"),
    ],
)
def test_the_totals_of_quantized_models(name, target):
    report = fuser.explain(MODELS / name, target=target, quantize="int8")
    assert_totals_add_up(report)
    assert loss.average_bits(loss.quantized(grouping.total(report))) > 8


def test_the_totals_of_many_shapes_and_fates():
    weights = [samples.fused(f"{'abcdefghij'[i % 10]}_{i}", 64, 8 + i % 40) for i in range(100)]
    assert_totals_add_up(samples.report(*weights, samples.left(weights[0]), *samples.calibrated().weights))


def test_readers_of_one_matrix_count_its_values_once(g):
    table = g.normal(256, 64)
    logits = g.MatMul(g.Gather(table, g.declare("int64", [1], "ids")), g.Transpose(table))
    report = fuser.explain(g.case(logits).model, target="fuser", quantize="int8")
    assert len(report.weights) == 2
    assert loss.average_bits(report.weights) == pytest.approx(8 * report.storage.low_bit / (256 * 64))
