"""Weights on integer kernels are healthy, and get a warning just where onnxruntime saturates on AVX2."""

import itertools
import pickle
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

import fuser
from fuser.cli import main
from fuser.report.explanation import render_explanation
from matchers.lazy import evaluate
from tests.accounting import integer_products as products
from tests.report.test_terminal import words

BYTES = (np.uint8, np.int8)
PATTERNS = ("neighbours", "negative neighbours", "at the limit", "opposite signs", "in different pairs")


def warns(case, **options):
    return any(
        "saturate" in text for each in fuser.explain(case.model, **options).weights for text in each.warnings
    )


@pytest.mark.parametrize("product", products.PRODUCTS)
def test_nothing_is_at_fault(product):
    result = fuser.fuse(products.case(product, pattern="at the limit").model, strict=True)
    report = result.report
    assert report.weights
    assert all(each.status == "kept" and each.integer_kernel and not each.reason for each in report.weights)
    assert report.storage.in_operators >= products.K * products.N
    assert (report.storage.low_bit, report.storage.float, report.matrices) == (0, 0, ())
    text = words(render_explanation(report))
    assert "nothing is wrong" in text
    assert "fault" not in text


def test_a_conv_on_float_activations_is_still_left(g):
    kernel = g.DequantizeLinear(g.rng.integers(-127, 128, (8, 4, 3, 3), np.int8), np.float32(0.1))
    report = fuser.explain(g.case(g.Conv(g.x(1, 4, 5, 5), kernel)).model)
    assert [(each.status, each.warnings) for each in report.weights] == [("left", ())]
    assert report.storage.low_bit == report.bytes_after


def test_the_last_slab_is_read_too(g, monkeypatch):
    monkeypatch.setattr(evaluate, "SLAB_ELEMENTS", 64)
    codes = np.zeros((5, 100), np.int8)
    codes[2:4, -1] = 100
    (weight,) = fuser.explain(
        g.case(g.DynamicQuantizeMatMul(g.x(1, 5), codes, products.ONE, **products.MS)).model
    ).weights
    assert (weight.k, weight.n) == (5, 100)
    assert "on 0.5% of" in weight.warnings[0]


def test_a_target_that_is_no_cpu_gets_no_warning():
    case = products.case(products.matmul_integer)
    assert warns(case)
    assert not warns(case, target="cuda")


def test_the_reported_models(shared_models, capsys):
    found = {
        name: fuser.explain(shared_models / "reports" / f"{name}.onnx").weights
        for name in ("dynamic_int8", "qmoe_node", "uint8_matmul", "uint8_conv")
    }
    assert [name for name, weights in found.items() if any(each.warnings for each in weights)] == [
        "dynamic_int8"
    ]
    assert [(each.bits, each.k, each.status) for each in found["qmoe_node"]] == [
        (4, 64, "kept"),
        (4, 32, "kept"),
    ]
    assert main(["fuse", str(shared_models / "reports" / "dynamic_int8.onnx"), "--strict"]) == 0
    assert "reduce_range" in capsys.readouterr().out


def emulated(cpu, cases):
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-P", Path(__file__).with_name("run_each.py")]
    given = pickle.dumps([(case.model.SerializeToString(), case.feeds) for case in cases])
    return pickle.loads(subprocess.run(command, input=given, capture_output=True, check=True).stdout)


def runs(case):
    try:
        ort.InferenceSession(case.model.SerializeToString(), providers=["CPUExecutionProvider"])
    except NoKernel:
        return False
    return True


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64 on x86-64"
)
def test_the_warning_agrees_with_onnxruntime_on_avx2():
    """A Haswell has AVX2 and no VNNI. A Nehalem has neither, and its sums are exact."""
    made = {key: products.case(*key) for key in itertools.product(products.PRODUCTS, BYTES, BYTES, PATTERNS)}
    cases = {key: case for key, case in made.items() if runs(case)}
    results = zip(
        cases, emulated("Haswell", cases.values()), emulated("Nehalem", cases.values()), strict=True
    )
    wrong = {key for key, avx2, exact in results if not np.allclose(avx2, exact, rtol=1e-4, atol=1e-6)}
    assert {key[0] for key in wrong} == set(products.PRODUCTS) - {products.depthwise_conv}
    assert {key for key, case in cases.items() if warns(case)} == wrong
