"""Float matrices that were a chain once."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import fuser
from fuser.storage.disk import DiskFile
from tests.fusion.checking import assert_close, assert_settled, fused, preserved, run
from tests.fusion.folding import folded
from tests.fusion.spellings import K, N, weight

ROOT = Path(__file__).parents[2]
EXPORTS = {
    path.name: path
    for folder in (ROOT.parent / "shared/models/exports", ROOT / "onnx_models/exports")
    for path in folder.glob("*.onnx")
}


def times(g, matrix):
    return g.case(g.MatMul(g.x(3, matrix.shape[1], dtype=matrix.dtype), matrix.T))


def recovered(case, **options):
    result = fused(case, **options)
    (found,) = result.report.weights
    assert (found.from_float, found.error) == ("recovered", None)
    return found


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("k", "block"), [(64, 16), (128, 32), (100, 32), (256, 128)])
def test_groups_bits_and_scales_come_back(g, target, dtype, bits, k, block):
    w = weight(g, k=k, bits=bits, block=block, dtype=dtype)
    found = recovered(times(g, w.values().astype(dtype)), target=target)
    assert found.bits in (bits, max(bits, 4))
    if k % block == 0:
        assert found.block_size == block
        assert found.bytes_after < found.bytes_before
    if dtype == np.float32 and bits == 4 and block > 16:
        assert found.proof == "bit-exact"


@pytest.mark.parametrize("block", [24, 48, 96])
def test_groups_that_are_no_power_of_two(g, block):
    assert recovered(times(g, weight(g, k=96, block=block).values().astype(np.float32))).bits == 4


def test_negative_scales_need_no_zero_point(g):
    w = weight(g)
    w.zeros[...], w.codes[:, ::32] = 8, 0
    w.scales *= g.rng.choice([-1, 1], w.scales.shape)
    found = recovered(times(g, w.values().astype(np.float32)), target="fuser")
    assert (found.bits, found.zero_point, found.proof) == (4, "none", "bit-exact")


def test_zero_points_that_are_not_whole(g, target):
    w = weight(g)
    w.zeros = w.zeros + g.rng.uniform(-0.5, 0.5, w.zeros.shape)
    assert recovered(times(g, w.values().astype(np.float32)), target=target).bits == 4


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("k", "block"), [(128, 32), (1024, 128), (320, 64)])
def test_groups_out_of_order(g, dtype, k, block):
    values = weight(g, n=160, k=k, block=block, dtype=dtype).values().astype(dtype)
    found = recovered(times(g, values[:, g.rng.permutation(k)]), target="fuser")
    assert (found.bits, found.block_size) == (4, block)


def test_flat_groups_and_dead_columns(g):
    values = weight(g, k=128).values().astype(np.float32)
    values[:2], values[5, :32], values[:, 32:35] = 0, 0.37, 0
    assert recovered(times(g, values)).block_size == 32


@pytest.mark.parametrize("levels", [(-1, 0, 1), (-1, 1), tuple(range(-100, 100))], ids=len)
def test_whole_numbers(g, levels):
    assert recovered(times(g, g.rng.choice(levels, (N, K)).astype(np.float32))).proof == "bit-exact"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("row", [0, 700])
def test_one_value_off_its_grid_keeps_the_matrix_float(g, dtype, row):
    w = weight(g, n=800, k=128, dtype=dtype, bits=8)
    values = w.values()
    values[row, 70] += w.scales[row, 2] * (0.5 if dtype == np.float16 else 0.01)
    w.codes[row, 64:66] = 0, 255
    values[row, 64:66] = w.values()[row, 64:66]
    assert preserved(times(g, values.astype(dtype))).report.weights == ()


@pytest.mark.parametrize("origin", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("mean", [0, 30])
def test_ordinary_floats_are_no_grid(g, origin, dtype, mean):
    matrix = (g.normal(256, 256) * (1 + mean * g.rng.random(256)) + mean).astype(origin).astype(dtype)
    assert fuser.explain(times(g, matrix).model).weights == ()


@pytest.mark.parametrize(
    "matrix",
    [np.eye(K), np.tril(np.ones((K, K))), np.ones((K, K)), np.add.outer(np.arange(K), np.arange(K))],
    ids=["identity", "mask", "constant", "positions"],
)
def test_tables_that_are_no_weights(g, matrix):
    assert preserved(times(g, matrix.astype(np.float32))).report.weights == ()


def test_it_can_be_skipped(g):
    case = times(g, weight(g).values().astype(np.float32))
    assert preserved(case, skip="recover").report.weights == ()
    assert_settled(fused(case, skip="layers"))


def test_quantize_loses_nothing_of_a_matrix_on_a_grid(g):
    assert recovered(times(g, weight(g, bits=8).values().astype(np.float32)), quantize="int4").bits == 8


@pytest.mark.parametrize("transposed", [False, True])
def test_an_ordinary_matrix_is_not_read_whole(g, tmp_path, monkeypatch, transposed):
    matrix = g.normal(2048, 2048)
    case = g.case(g.Gemm(g.x(3, 2048), matrix, transB=transposed))
    onnx.save(case.model, tmp_path / "m.onnx", save_as_external_data=True)
    sizes, read = [], DiskFile.read
    monkeypatch.setattr(DiskFile, "read", lambda file, at, size: sizes.append(size) or read(file, at, size))
    assert fuser.explain(tmp_path / "m.onnx").weights == ()
    assert 0 < sum(sizes) < matrix.nbytes / 10


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_matrix_is_found_from_its_corner(g, tmp_path, transposed):
    values = weight(g, n=768, k=512).values().astype(np.float32)
    case = g.case(g.Gemm(g.x(3, 512), values if transposed else values.T, transB=transposed))
    expected = run(case.model, case.feeds)
    onnx.save(case.model, tmp_path / "m.onnx", save_as_external_data=True)
    result = fuser.fuse(tmp_path / "m.onnx")
    assert [each.from_float for each in result.report.weights] == ["recovered"]
    assert_close(run(result.model, case.feeds), expected)


@pytest.mark.parametrize("name", sorted(EXPORTS))
def test_real_exports_come_back_from_floats(name):
    model = onnx.load(EXPORTS[name])
    chains = [each for each in fuser.explain(model, skip="layers").weights if each.status == "fused"]
    found = [each for each in fuser.explain(folded(model), skip="layers").weights if each.from_float]
    assert [(each.k, each.n, each.bits) for each in found] == [(each.k, each.n, each.bits) for each in chains]
    assert all(each.proof for each in found)


@pytest.mark.parametrize(
    ("dtype", "large"), [(np.float32, 1e8), (np.float16, 3e3), (ml_dtypes.bfloat16, 300)]
)
@pytest.mark.parametrize("alike", [False, True], ids=["various", "alike"])
def test_small_values_do_not_vanish_beside_a_large_one(g, dtype, large, alike):
    matrix = g.rng.uniform(-1, 1, (N, 1 if alike else K)) * np.ones(K)
    matrix[:, 5::16] = large * g.rng.uniform(1, 2, (N, 1))
    found = fuser.explain(times(g, matrix.astype(dtype)).model).weights
    # Columns that are alike can be sorted into groups of their own, which loses nothing.
    assert [each.proof for each in found] == ["bit-exact"] * alike


def test_a_table_of_whole_numbers_stays_whole(g, target):
    table = (3 * g.rng.integers(0, 15, (300, 32)) + 1).astype(np.float32)
    case = g.case(g.Gather(table, g.input(np.arange(300))))
    assert recovered(case, target=target).proof == "bit-exact"
