"""Weights whose codes index 16 levels, on every kernel that runs here and through the operators."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import fuser
from fuser.formats import ACCURACIES
from fuser.kernels.tiled import TileLayout
from fuser.operators.lowbit.matmul_bnb4 import CODEBOOKS
from tests.kernels.weights import (
    NATIVE,
    activations,
    error,
    gather_model,
    needs_native,
    random_weight,
    tiled_model,
    tolerance,
)
from tests.running import run, session

DATA = Path(__file__).parent / "data"
NF4 = CODEBOOKS[1]
WHOLE = (-128, 127, 0, 1, -1, 2, 3, 5, -8, 13, -21, 34, -55, 89, 100, -101)
KERNELS = [("numpy", "exact"), *itertools.product(NATIVE, ACCURACIES)]


def coded(codebook, *sizes, **options):
    return replace(random_weight(*sizes, **options), codebook=codebook)


@pytest.mark.parametrize(("backend", "accuracy"), KERNELS)
def test_every_form_at_every_height_of_register_tile(backend, accuracy):
    for codebook, block_size, dtype in itertools.product((NF4, WHOLE), (16, 64), ("float32", "float16")):
        weight = coded(codebook, 37, 300, block_size=block_size, dtype=dtype, bias=block_size == 16)
        prepared, a = weight.prepare(backend), activations(13, 300, dtype=dtype)
        # The integer modes never round a level, so they leave NF4 exact.
        bound = tolerance(accuracy if codebook is WHOLE else "exact", dtype)
        for m in (1, 2, 3, 4, 5, 6, 13):
            assert error(prepared(a[:m], accuracy=accuracy), weight.product(a[:m])) < bound


@pytest.mark.parametrize("backend", [name for name in NATIVE if name != "portable-stream"])
def test_whole_levels_do_run_on_the_integer_kernels(backend):
    weight, a = coded(WHOLE, 16, 256), activations(2, 256)
    assert error(weight.prepare(backend)(a, accuracy="int8"), weight.product(a)) > tolerance("int16")


@needs_native
@pytest.mark.usefixtures("each_isa")
def test_the_operators():
    members, a = [coded(NF4, n, 70, bias=True, seed=n) for n in (20, 5)], activations(3, 70)
    for actual, weight in zip(run(tiled_model(*members), {"a": a}), members, strict=True):
        assert error(actual, weight.product(a)) < tolerance("exact")
    (rows,) = run(gather_model(members[0]), {"ids": np.array([19, 0, -2])})
    np.testing.assert_array_equal(rows, members[0].dense()[[19, 0, -2]].astype(np.float32))


def test_only_a_codebook_needs_version_2():
    plain, weight = random_weight(20, 70), coded(NF4, 20, 70)
    assert plain.layout.attributes()["layout_version"] == 1
    assert weight.layout.attributes() == plain.layout.attributes() | {"layout_version": 2, "codebook": [*NF4]}
    assert TileLayout.from_attributes(weight.layout.attributes()) == weight.layout
    np.testing.assert_array_equal(weight.blob(), plain.blob())


@needs_native
def test_a_stored_model_of_layout_version_2_still_runs_and_unfuses():
    stored, model = np.load(DATA / "tiled_v2.npz"), onnx.load(DATA / "tiled_v2.onnx")
    for each in (model, fuser.unfuse(model).model):
        (actual,) = run(each, {"ids": stored["ids"]})
        assert error(actual, stored["y0"]) < tolerance("exact")


FAULTS = [
    ({"codebook": None}, "codebook is missing"),
    ({"codebook": [1.0] * 15}, "codebook must have 16 levels"),
    ({"codebook": [1.0] * 17}, "codebook must have 16 levels"),
    ({"codebook": "nf4"}, "codebook .*list"),
    ({"codebook": [np.nan] * 16}, "must be from -256 to 256"),
    ({"codebook": [1e30] * 16}, "must be from -256 to 256"),
    ({"bits": 8}, "needs 4 bits and no zero points"),
    ({"zero_point": "packed"}, "needs 4 bits and no zero points"),
    ({"layout_version": 1}, "a codebook needs layout_version 2"),
]


@needs_native
@pytest.mark.parametrize(("changes", "message"), FAULTS)
@pytest.mark.parametrize("read", [session, fuser.fuse, fuser.unfuse])
def test_a_bad_codebook_is_refused(read, changes, message):
    with pytest.raises(fuser.FuserError, match=message):
        read(tiled_model(coded(NF4, 20, 70), **changes))


def test_bad_operands_and_the_gpu_backend_are_refused():
    with pytest.raises(fuser.FuserError, match="needs 4 bits and no zero points"):
        coded(NF4, 4, 32, zero_point="packed").prepare()
    with pytest.raises(fuser.FuserError, match="only the CPU kernels take a codebook"):
        coded(NF4, 4, 32).prepare("triton")
