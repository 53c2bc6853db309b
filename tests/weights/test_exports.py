"""Models that real tools quantized and exported."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.graphs import Case
from tests.weights.checking import assert_settled, preserved

EXPORTS = Path(__file__).resolve().parents[2] / "onnx_models" / "exports"
MANIFEST = json.loads((EXPORTS / "manifest.json").read_text())


def feed(value, rng):
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    shape = [dim.dim_value or 3 for dim in tensor.shape.dim]
    return (rng.integers(0, 256, shape) if dtype.kind == "i" else rng.standard_normal(shape)).astype(dtype)


def recovered(result):
    """Some exporters fold their smaller weights to float."""
    return sum(weight.from_float == "recovered" for weight in result.report.weights)


def check(path, entry, target):
    model, rng = onnx.load(path), np.random.default_rng(0)
    case = Case(model, {value.name: feed(value, rng) for value in model.graph.input})
    result = preserved(case, target=target)
    report = result.report
    assert report.count("fused") - recovered(result) == entry["fusable"]
    assert report.count("kept") + report.count("rewritten") == entry["already_fused"]
    reasons = [weight.reason.code for weight in report.weights if weight.reason]
    assert reasons == ["scales-along-n"] * (entry["chains"] - entry["fusable"])
    assert any(weight.warnings for weight in report.weights) == ("truncating Div" in entry.get("note", ""))
    return result


@pytest.mark.parametrize("name", MANIFEST)
def test_regression_exports(name, target):
    result = check(EXPORTS / name, MANIFEST[name], target)
    assert not recovered(result)
    assert_settled(result, target=target)


def test_all_283_chains_of_the_full_set(shared_models, native, subtests):
    folder = shared_models / "exports"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert sum(entry["fusable"] for entry in manifest.values()) == 283
    # The others are copies, which the test above covers.
    folded = 0
    for name in sorted(manifest.keys() - MANIFEST.keys()):
        with subtests.test(name):
            assert not recovered(check(folder / name, manifest[name], "onnxruntime"))
            folded += recovered(check(folder / name, manifest[name], "fuser"))
    assert folded == 16
