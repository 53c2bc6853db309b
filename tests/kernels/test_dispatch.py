"""The public calls: what they accept, what they pick, and what they say when they cannot."""

import copy
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import fuser
from fuser import FuserError
from fuser.formats import ACCURACIES
from fuser.kernels import info, library, matmul_nbits, native, prepare, tuning
from fuser.kernels.dispatch import choose
from fuser.kernels.variants import VARIANTS, Problem
from tests.kernels.weights import NATIVE, activations, error, needs_native, random_weight, tolerance

WEIGHT = random_weight(6, 70, zero_point="packed", bias=True)
CALL = {
    "a": activations(3, 70),
    "b": WEIGHT.b,
    "scales": WEIGHT.scales,
    "zero_points": WEIGHT.zero_points,
    "bias": WEIGHT.bias,
    "block_size": 32,
}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": activations(3, 97)}, r"b must have shape \[N, 4, 16\] for K=97"),
        ({"a": np.float32(1)}, "at least one axis"),
        ({"a": np.zeros((3, 0), np.float32)}, "K must be from 1"),
        ({"a": np.zeros((3, 70))}, "float32 or float16 activations, not float64"),
        ({"a": np.zeros((3, 70), ">f4")}, "float32 or float16 activations"),
        ({"a": [[1], [1, 2]]}, "a cannot be read as an array"),
        ({"b": WEIGHT.b.view(np.int8)}, "b must be uint8, got int8"),
        ({"b": WEIGHT.b.reshape(6, -1)}, "b must have shape"),
        ({"scales": WEIGHT.scales.T}, r"scales must have shape \[6, 3\], got \[3, 6\]"),
        ({"scales": None}, "scales must be float32"),
        ({"zero_points": np.zeros((6, 3), np.uint8)}, r"zero_points must have shape \[6, 2\]"),
        ({"zero_points": np.zeros((6, 2), np.int8)}, "zero_points must be uint8 or"),
        ({"bias": WEIGHT.bias[:5]}, r"bias must have shape \[6\]"),
        ({"bits": 7}, "bits must be 2, 3, 4, 5, 6 or 8"),
        ({"block_size": 48}, "power of two"),
        ({"block_size": 32.0}, "block_size must be an integer"),
        ({"accuracy": "fast"}, "accuracy must be one of exact, int16, int8"),
        ({"accuracy": ["int8"]}, "accuracy must be one of"),
        ({"split_k": 0}, "split_k must be a positive integer"),
        ({"split_k": 1.5}, "split_k must be a positive integer"),
        ({"backend": "sse"}, "unknown backend 'sse': use native, "),
        ({"backend": "numpy", "accuracy": "int8"}, "'numpy' cannot run: it has no int8 mode"),
        ({"backend": "numpy", "split_k": 2}, "'numpy' cannot run: it does not split K"),
    ],
)
def test_bad_input_is_one_line(changes, message):
    with pytest.raises(FuserError, match=message) as caught:
        matmul_nbits(**CALL | changes)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("backend", [None, "numpy"])
def test_flat_strided_and_unaligned_operands(backend):
    unaligned = np.zeros(CALL["a"].nbytes + 1, np.uint8)[1:].view(np.float32).reshape(3, 70)
    unaligned[:] = CALL["a"]
    for a in (unaligned, np.asfortranarray(CALL["a"])):
        changes = {"a": a, "b": np.asfortranarray(WEIGHT.b), "bias": np.repeat(WEIGHT.bias, 2)[::2]}
        changes |= {name: CALL[name].ravel() for name in ("scales", "zero_points")}
        actual = matmul_nbits(**CALL | changes, backend=backend)
        assert error(actual, WEIGHT.product(a)) < tolerance("exact")


@pytest.mark.parametrize("backend", [None, "numpy"])
def test_a_prepared_weight_is_a_copy_and_takes_any_rank(backend):
    weight = random_weight(6, 70, zero_point="float", dtype=ml_dtypes.bfloat16, bias=True)
    prepared, expected = weight.prepare(backend), weight.product(CALL["a"])
    for array in (weight.b, weight.scales, weight.zero_points, weight.bias):
        array[:] = 0
    assert error(prepared(CALL["a"][0]), expected[0]) < tolerance("exact")
    assert error(copy.deepcopy(prepared)(CALL["a"][None]), expected[None]) < tolerance("exact")
    assert prepared(np.zeros((2, 0, 70), np.float32)).shape == (2, 0, 6)
    with pytest.raises(FuserError, match="last axis of a must be K=70"):
        prepared(activations(69))


def test_a_weight_of_no_columns():
    prepared = prepare(WEIGHT.b[:0], WEIGHT.scales[:0], k=70, block_size=32)
    assert prepared(CALL["a"]).shape == (3, 0)


@needs_native
@pytest.mark.parametrize("accuracy", ACCURACIES)
def test_few_rows_stream_and_many_go_to_panels(accuracy):
    few, many = (choose(Problem(m, 4096, 4096, accuracy=accuracy)) for m in (1, 512))
    assert [few.variant.name, many.variant.name] == NATIVE[:2]
    assert few.split_k == many.split_k == 1


@needs_native
def test_k_is_split_only_when_n_is_small_and_k_large():
    assert choose(Problem(1, 16, 2**18)).split_k >= 8
    assert choose(Problem(128, 32, 8192)).split_k >= 4
    assert choose(Problem(1, 16, 256)).split_k == 1
    assert choose(Problem(1, 16, 2**18), split_k=1).split_k == 1
    assert choose(Problem(1, 4096, 100), split_k=2**70).split_k == 4


@needs_native
def test_the_environment_pins_an_instruction_set_and_a_name_overrides_it(monkeypatch):
    monkeypatch.setenv("ONNX_FUSER_ISA", "portable")
    assert choose(Problem(1, 64, 64)).variant.name == "portable-stream"
    assert choose(Problem(1, 64, 64), NATIVE[1]).variant.name == NATIVE[1]


@needs_native
def test_an_instruction_set_that_cannot_run_says_why(monkeypatch):
    absent = next(v for v in VARIANTS if v.backend == "native" and v.name not in NATIVE)
    reason = native.unavailable(absent)
    with pytest.raises(FuserError, match=f"backend '{absent.family}' cannot run: {reason}"):
        WEIGHT.prepare(absent.family)
    for name, why in ((absent.family, reason), ("mmx", "it is not one of")):
        monkeypatch.setenv("ONNX_FUSER_ISA", name)
        for call in (WEIGHT.prepare, fuser.ops_library_path):
            with pytest.raises(FuserError, match=f"ONNX_FUSER_ISA={name} cannot run: {why}"):
                call()


@needs_native
@pytest.mark.parametrize("count", ["0", "many", "-1", "9" * 5000])
def test_a_bad_thread_count(monkeypatch, count):
    monkeypatch.setenv("ONNX_FUSER_THREADS", count)
    with pytest.raises(FuserError, match="ONNX_FUSER_THREADS must be from 1"):
        WEIGHT.prepare()


@needs_native
def test_info_names_what_runs():
    rows = dict(info.describe())
    assert rows["native library"] == fuser.ops_library_path()
    assert rows[native.default_isa()] == "in use"
    assert rows["int8, M=1"].startswith(NATIVE[0])
    assert rows["tuning"].startswith("shipped defaults")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (library.NOTE_NAME, "was not built: no compiler"),
        (library.FILE_NAME, "cannot be loaded"),
        ("other", "was not built: install the package"),
    ],
)
def test_without_the_library_numpy_runs_and_the_rest_says_why(monkeypatch, tmp_path, file, message):
    (tmp_path / file).write_text("no compiler\n")
    monkeypatch.setattr(library, "_folders", lambda: [tmp_path])
    monkeypatch.setattr(library, "_open", library._open.__wrapped__)
    monkeypatch.setattr(tuning.gpu, "tune", lambda progress: [])
    assert error(matmul_nbits(**CALL, accuracy="int8"), WEIGHT.product(CALL["a"])) < tolerance("exact")
    rows = dict(info.describe())
    assert message in rows["native library"]
    assert rows["int8, M=1"].startswith("numpy")
    for call in (lambda: WEIGHT.prepare("native"), fuser.ops_library_path, tuning.tune):
        with pytest.raises(FuserError, match=message):
            call()


@pytest.mark.slow
def test_a_product_on_the_cpu_imports_only_numpy():
    script = """
import sys, numpy, fuser.kernels
b, ones = numpy.zeros((1, 1, 8), "uint8"), numpy.ones(16, "float32")
print(fuser.kernels.matmul_nbits(ones, b, ones[:1], block_size=16))
print({"onnx", "onnxruntime", "psutil", "rich", "torch", "typer", "fuser.kernels.gpu"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["[-128.]", "set()"]


def test_a_gpu_refuses_widths_that_only_the_cpu_takes():
    with pytest.raises(FuserError, match="triton: only the CPU kernels take 5 bits"):
        choose(Problem(1, 16, 32, bits=5, device="cuda:0"))
