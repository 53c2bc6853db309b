"""The kernels' results, in the interpreter."""

import itertools

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

import torch

from fuser.kernels.gpu import backend, launching, layout
from fuser.kernels.gpu.devices import INTERPRETER
from fuser.kernels.gpu.plans import Plan
from fuser.kernels.gpu.tiles import Tile, candidates
from tests.gpu.products import assert_product, make_layer, rows_for

VARIANTS = {"triton-gemv": 1, "triton-splitk": 5, "triton-gemm": 35}
FORMATS = list(itertools.product([2, 4, 8], ["none", "packed", "float"]))


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "zero_point"), FORMATS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_every_format_with_nvidia_instructions(pretend, dtype, bits, zero_point):
    pretend("sm_90")
    block_size = 16 << FORMATS.index((bits, zero_point)) % 5
    layer = make_layer(13, 150, bits, block_size, zero_point, dtype)
    for variant in ("triton-gemv", "triton-splitk"):
        a = rows_for(layer, VARIANTS[variant])
        assert_product(layer, a, layer.prepare(variant)(a))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "gfx942", "gfx1201"])
def test_each_gpus_largest_tile(pretend, arch, dtype):
    pretend(arch)
    m, n = (300, 272) if dtype == "float16" else (70, 40)
    layer = make_layer(n, 70, zero_point="packed", dtype=dtype)
    a = rows_for(layer, m)
    assert_product(layer, a, layer.prepare("triton")(a))


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("block_size", [16, 64, 512, 4096])
def test_blocks_shorter_and_longer_than_a_step(variant, block_size):
    layer = make_layer(9, 1100 if variant == "triton-gemv" else 530, 8, block_size, "packed")
    a = rows_for(layer, VARIANTS[variant])
    assert_product(layer, a, layer.prepare(variant)(a))


@pytest.mark.slow
@pytest.mark.parametrize("split_k", [2, 3, 1000])
@pytest.mark.parametrize(
    ("variant", "m", "k"),
    [("gemv", 2, 4100), ("splitk", 3, 530), ("atomic", 3, 530), ("gemm", 33, 270)],
)
def test_uneven_splits_of_five_steps_the_last_partial(variant, m, k, split_k):
    layer = make_layer(7, k, 8, zero_point="packed", dtype="float16" if variant == "gemm" else "float32")
    a = rows_for(layer, m)
    assert_product(layer, a, layer.prepare(f"triton-{variant}")(a, split_k=split_k))


def test_splits_are_added_first_to_last():
    """In float32, (2**24 + 1) - 2**24 is 0 in this order alone."""
    layer = make_layer(1, 192, 8, dtype="float32", bias=False)
    layer.b[:], layer.scales[:] = 129, 1
    a = np.zeros((2, 192), np.float32)
    a[:, ::64] = [[2**24, 1, -(2**24)], [2**24, -(2**24), 1]]
    assert layer.prepare("triton-splitk")(a, split_k=3).tolist() == [[0], [1]]


def test_atomic_adds_in_float16():
    layer = make_layer(7, 256, 8)
    a = rows_for(layer, 3)
    assert_product(layer, a, layer.prepare("triton-atomic")(a, split_k=2))


@pytest.mark.parametrize("variant", VARIANTS)
def test_scales_of_another_type_are_not_rounded(variant):
    layer = make_layer(9, 64, 8, dtype="float32", bias=False)
    layer.scales *= 1e-3  # subnormal in float16, though most weights are not
    a = rows_for(layer, VARIANTS[variant], "float16") * np.float16(100)
    assert_product(layer, a, layer.prepare(variant)(a))


@pytest.mark.parametrize("variant", VARIANTS)
def test_padding_codes_that_would_overflow_do_no_harm(variant):
    layer = make_layer(3, 20, 8, 64, bias=False)
    layer.b[..., :20], layer.b[..., 20:], layer.scales[:] = 129, 255, 1000
    a = rows_for(layer, VARIANTS[variant])
    assert_product(layer, a, layer.prepare(variant)(a))


@pytest.mark.slow
def test_rows_past_the_first_band_and_strided_tensors():
    layer = make_layer(40, 20, 8)
    a = rows_for(layer, 1300)
    strided = torch.from_numpy(a.T.copy()).T
    plan = Plan("gemm", Tile(256, 32, 32, 4, 2), 1)
    assert_product(layer, a, launching.multiply(strided, device_weight(layer), plan, INTERPRETER).numpy())


@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (0, 64)])
def test_leading_axes(shape):
    layer = make_layer(5, 64)
    a = rows_for(layer, 6).ravel()[: np.prod(shape)].reshape(shape)
    assert_product(layer, a, layer.prepare("triton")(a))


def test_a_weight_without_columns():
    layer = make_layer(0, 5, zero_point="packed")
    assert layer.prepare("triton")(rows_for(layer, 2)).shape == (2, 0)


def device_weight(layer):
    arrays = (layer.b, layer.scales, layer.zero_points, layer.bias)
    tensors = (None if x is None else backend.as_tensor(x) for x in arrays)
    return layout.pack(*tensors, k=layer.k, bits=layer.bits, block_size=layer.block_size)


def test_packing_in_slabs_changes_nothing(monkeypatch):
    layer = make_layer(70, 300)
    whole = device_weight(layer)
    monkeypatch.setattr(layout, "_SLAB_CODES", 512 * 20)
    assert torch.equal(device_weight(layer).words, whole.words)


def test_padding_covers_every_tile_that_loads_without_a_mask():
    from tests.gpu.compiling import DEVICES

    for device, algorithm, m in itertools.product(
        DEVICES.values(), ["gemv", "splitk", "gemm"], [1, 32, 128, 999]
    ):
        for tile in candidates(algorithm, m, device):
            assert layout.COLUMN_MULTIPLE % tile.columns == 0
            assert algorithm == "gemv" or layout.K_MULTIPLE % tile.depth == 0
