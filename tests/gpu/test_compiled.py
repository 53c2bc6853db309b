"""The machine code of the kernels, compiled ahead of time for GPUs that need not be here."""

import functools
import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

from tests.gpu.compiling import DEVICES, Build, distinct_tiles, shipped

pytestmark = pytest.mark.slow

MATRIX_INSTRUCTION = {"sm_80": "HMMA", "sm_90": "HGMMA", "gfx942": "v_mfma", "gfx1201": "v_wmma"}
NVIDIA = ("sm_80", "sm_90")


@pytest.fixture(scope="module")
def compiled():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compiling", "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **pipes) as compiler:

        @functools.cache
        def kernels_of(build):
            print(json.dumps(asdict(build)), file=compiler.stdin, flush=True)
            answer = json.loads(compiler.stdout.readline())
            assert isinstance(answer, list), answer
            return answer

        yield kernels_of


def count(instructions, *prefixes):
    return sum(times for name, times in instructions.items() if name.startswith(prefixes))


@pytest.mark.parametrize("build", [build for arch in DEVICES for build in shipped(arch)], ids=str)
def test_shipped_kernel(compiled, build):
    (kernel,) = compiled(build)
    assert kernel["shared"] <= DEVICES[build.arch].shared_bytes
    assert kernel["stores"] == 1, "only the result may be written to global memory"
    assert (count(kernel["all"], MATRIX_INSTRUCTION[build.arch]) > 0) == (build.algorithm != "gemv")
    if build.arch in NVIDIA:
        assert kernel["stack"] == count(kernel["all"], "LDL", "STL") == 0, "registers spill"
        assert set(kernel["weight_load_bytes"]) == {16}
        assert count(kernel["loop"], "LDGSTS.E.BYPASS.128") > 0
        assert count(kernel["loop"], "I2F") == 0


@pytest.mark.parametrize(
    "build",
    [b for arch in NVIDIA for b in shipped(arch) if b.dtype != "float32" and b.scale_type is None],
    ids=str,
)
def test_weights_go_from_the_pipeline_to_the_product_in_registers(compiled, build):
    loop = compiled(build)[0]["loop"]
    assert count(loop, "STS", "SHFL", "STG") == 0
    assert count(loop, "LDG.") == 0, "a load is waited for, not made ahead"


@pytest.mark.parametrize("arch", NVIDIA)
def test_eight_weights_are_decoded_in_about_thirteen_instructions(compiled, arch):
    (kernel,) = compiled(Build(arch, "splitk", 16))
    decoding = count(kernel["loop"], "LOP3", "SHF", "PRMT", "HADD2", "HMUL2", "HFMA2", "F2F")
    assert 12 <= decoding / kernel["weights_per_thread"] * 8 <= 14


@pytest.mark.skipif(
    "ONNX_FUSER_ALL_TILES" not in os.environ, reason="set ONNX_FUSER_ALL_TILES: a minute more"
)
@pytest.mark.parametrize("build", [b for arch in NVIDIA for b in distinct_tiles(arch, None)], ids=str)
def test_tiles_that_tuning_tries_fit_and_do_not_spill(compiled, build):
    (kernel,) = compiled(build)
    assert kernel["shared"] <= DEVICES[build.arch].shared_bytes
    assert kernel["stack"] == 0
    assert set(kernel["weight_load_bytes"]) == {16}


@pytest.mark.parametrize("arch", DEVICES)
def test_split_k_uses_no_atomics_unless_asked(compiled, arch):
    product, addition = compiled(Build(arch, "splitk", 16, split_k=3))
    for kernel in (product, addition):
        assert not [name for name in kernel["all"] if "atomic" in name or name.startswith(("ATOM", "RED"))]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("arch", DEVICES)
def test_atomic_adds_are_allowed_just_where_they_are_one_instruction(compiled, arch, dtype):
    (kernel,) = compiled(Build(arch, "atomic", 16, dtype, split_k=3))
    atomics = [name for name in kernel["all"] if "atomic" in name or name.startswith(("ATOM", "RED"))]
    assert atomics
    assert DEVICES[arch].adds_atomically(dtype) != any("CAS" in n or "cmpsw" in n for n in atomics)


@pytest.mark.parametrize("algorithm", ["gemv", "splitk"])
def test_sizes_of_one_which_triton_makes_constants(compiled, algorithm):
    (kernel,) = compiled(Build("sm_80", algorithm, 1, n=1, k=1))
    assert kernel["stores"] == 1
