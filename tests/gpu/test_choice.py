"""The Triton variants in the dispatch table, on GPUs that torch is made to report."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from fuser.errors import FuserError
from fuser.kernels.dispatch import choose
from fuser.kernels.gpu import devices, tuning
from fuser.kernels.variants import Problem
from tests.gpu.products import make_layer

LAYER = Problem(1, 4096, 4096, dtype="float16", device="cuda:0")


def run_python(code, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", code], env=inherited | environment, check=True)


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    monkeypatch.setattr(devices, "missing_packages", devices.missing_packages.__wrapped__)
    with pytest.raises(FuserError, match=r"torch and triton are not installed.*onnx-fuser\[triton\]"):
        make_layer(4, 32).prepare("triton")
    assert tuning.tune() == []
    assert "not installed" in tuning.describe()[0][1]


def test_without_a_gpu_triton_is_an_error(report_gpus):
    report_gpus()
    with pytest.raises(FuserError, match="backend 'triton' cannot run: torch finds no CUDA or ROCm GPU"):
        make_layer(4, 32).prepare("triton")
    assert tuning.tune() == []


def test_the_interpreter_is_never_picked_by_itself(report_gpus, monkeypatch):
    report_gpus("sm_90")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert choose(replace(LAYER, device="cpu")).variant.backend != "triton"
    with pytest.raises(FuserError, match="TRITON_INTERPRET is set"):
        choose(LAYER)
    with pytest.raises(FuserError, match="does not compute in bfloat16"):
        choose(replace(LAYER, dtype="bfloat16"), "triton")
    assert tuning.tune() == []


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_rows_decide_the_variant(report_gpus, arch):
    report_gpus(arch)
    names = [choose(replace(LAYER, m=m)).variant.name for m in (1, 2, 32, 33, 5000)]
    assert names == ["triton-gemv", "triton-splitk", "triton-splitk", "triton-gemm", "triton-gemm"]
    assert choose(replace(LAYER, device="cpu")).variant.backend != "triton"
    assert tuning.describe()[0] == ("cuda:0", f"A GPU, {arch}, 108 multiprocessors")


def test_k_is_split_when_columns_cannot_fill_the_gpu_or_when_asked(report_gpus):
    report_gpus("sm_80")
    assert choose(replace(LAYER, m=8)).split_k == 5
    assert choose(replace(LAYER, m=8, n=32000)).split_k == 1
    assert choose(replace(LAYER, m=8, k=256)).split_k == 1
    assert choose(replace(LAYER, m=1024)).split_k == 1
    assert choose(replace(LAYER, m=1024), split_k=7).split_k == 7


def test_atomics_only_by_name_and_only_where_the_gpu_has_them(report_gpus):
    report_gpus("sm_80", "sm_90")
    problem = replace(LAYER, m=8, dtype="bfloat16")
    assert choose(problem, "triton", 4).variant.name == "triton-splitk"
    assert choose(replace(problem, device="cuda:1"), "triton-atomic").variant.name == "triton-atomic"
    with pytest.raises(FuserError, match=r"\(sm_80\) has no atomic add for bfloat16"):
        choose(problem, "triton-atomic")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device": "cpu"}, "takes cuda arrays"),
        ({"device": "cuda:1"}, "compute capability 8.0"),
        ({"dtype": "float64"}, "not float64"),
        ({"accuracy": "int8"}, "no int8 mode"),
        ({"k": 2**23}, "at most 4194304"),
    ],
)
def test_refusals_say_why(report_gpus, change, message):
    report_gpus("sm_80", "sm_75")
    with pytest.raises(FuserError, match=message):
        choose(replace(LAYER, **change), "triton")


@pytest.mark.parametrize("arch", ["gfx803", "gfx900", "gfx90c", "gfx1010", "gfx1030", "gfx1036"])
def test_an_amd_gpu_that_triton_cannot_compile_for_is_refused(report_gpus, arch):
    report_gpus(arch)
    with pytest.raises(FuserError, match=f"RDNA 3 or later, and A GPU is {arch}"):
        choose(LAYER, "triton")
    assert tuning.tune() == []


@pytest.mark.parametrize("arch", ["gfx906", "gfx90a", "gfx950", "gfx1100", "gfx1151", "gfx1250"])
def test_later_amd_gpus_are_taken(report_gpus, arch):
    report_gpus(arch)
    assert choose(LAYER).variant.name == "triton-gemv"


@pytest.mark.slow
def test_the_table_imports_neither_torch_nor_triton():
    run_python(
        "import sys, fuser.kernels.gpu.backend, fuser.kernels.gpu.tuning\n"
        "assert not {'torch', 'triton'} & set(sys.modules)"
    )


@pytest.mark.slow
@pytest.mark.usefixtures("report_gpus")
def test_no_import_touches_a_gpu():
    run_python(
        "import importlib, pkgutil, torch, triton, fuser.kernels.gpu as gpu\n"
        "torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = None\n"
        "type(triton.runtime.driver).active = None\n"
        "for module in pkgutil.iter_modules(gpu.__path__):\n"
        "    importlib.import_module(f'{gpu.__name__}.{module.name}')"
    )
