"""Float matrices that were a chain once."""

from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import fuser
from fuser.storage.tensors import DiskFile
from tests.running import assert_close, run
from tests.weights.checking import assert_settled, fused, preserved, stored_bytes
from tests.weights.folding import folded
from tests.weights.spellings import K, N, weight

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("native")
EXPORTS = {
    path.name: path
    for folder in (ROOT.parent / "shared/models/exports", ROOT / "onnx_models/exports")
    for path in folder.glob("*.onnx")
}


def times(g, matrix):
    return g.case(g.MatMul(g.x(3, matrix.shape[1], dtype=matrix.dtype), matrix.T))


def stays_float(case, **options):
    """Gives the report."""
    result = preserved(case, **options)
    assert result.report.weights == ()
    assert stored_bytes(result.model) == stored_bytes(case.model)
    return result.report


def recovered(case, **options):
    """Without `target`, on our own. With one, as `--quantize` does it, which recovers whatever the speed."""
    result = fused(case, **({"quantize": "int8"} if "target" in options else {"target": "fuser"}) | options)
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
def test_groups_that_are_no_power_of_two(g, target, block):
    assert (
        recovered(times(g, weight(g, k=96, block=block).values().astype(np.float32)), target=target).bits == 4
    )


def test_negative_scales_need_no_zero_point(g):
    w = weight(g)
    w.zeros[...], w.codes[:, ::32] = 8, 0
    w.scales *= g.rng.choice([-1, 1], w.scales.shape)
    found = recovered(times(g, w.values().astype(np.float32)))
    assert (found.bits, found.zero_point, found.proof) == (4, "none", "bit-exact")


def test_zero_points_that_are_not_whole(g, target):
    w = weight(g)
    w.zeros = w.zeros + g.rng.uniform(-0.5, 0.5, w.zeros.shape)
    assert recovered(times(g, w.values().astype(np.float32)), target=target).bits == 4


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("k", "block"), [(128, 32), (1024, 128), (320, 64)])
def test_groups_out_of_order(g, dtype, k, block):
    values = weight(g, n=160, k=k, block=block, dtype=dtype).values().astype(dtype)
    found = recovered(times(g, values[:, g.rng.permutation(k)]))
    assert (found.bits, found.block_size) == (4, block)


def test_flat_groups_and_dead_columns(g):
    values = weight(g, k=128).values().astype(np.float32)
    values[:2], values[5, :32], values[:, 32:35] = 0, 0.37, 0
    assert recovered(times(g, values)).block_size == 32


@pytest.mark.parametrize("levels", [(-1, 0, 1), (-1, 1), tuple(range(-100, 100))], ids=len)
def test_whole_numbers(g, levels):
    assert recovered(times(g, g.rng.choice(levels, (N, K)).astype(np.float32))).proof == "bit-exact"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("row", [0, 700])
def test_one_value_off_its_grid_keeps_the_matrix_float(g, dtype, row):
    w = weight(g, n=800, k=128, dtype=dtype, bits=8)
    values = w.values()
    values[row, 70] += w.scales[row, 2] * (0.5 if dtype == np.float16 else 0.01)
    w.codes[row, 64:66] = 0, 255
    values[row, 64:66] = w.values()[row, 64:66]
    stays_float(times(g, values.astype(dtype)), target="fuser")


@pytest.mark.parametrize("origin", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("mean", [0, 30])
def test_ordinary_floats_are_no_grid(g, origin, dtype, mean):
    matrix = (g.normal(256, 256) * (1 + mean * g.rng.random(256)) + mean).astype(origin).astype(dtype)
    assert fuser.explain(times(g, matrix).model, target="fuser").weights == ()


@pytest.mark.parametrize(
    "matrix",
    [np.eye(K), np.tril(np.ones((K, K))), np.ones((K, K)), np.add.outer(np.arange(K), np.arange(K))],
    ids=["identity", "mask", "constant", "positions"],
)
def test_tables_that_are_no_weights(g, matrix):
    stays_float(times(g, matrix.astype(np.float32)), target="fuser")


def test_it_can_be_skipped(g):
    case = times(g, weight(g).values().astype(np.float32))
    stays_float(case, target="fuser", skip="recover")
    assert_settled(fused(case, target="fuser", skip="layers"), target="fuser")


def test_quantize_loses_nothing_of_a_matrix_on_a_grid(g):
    assert recovered(times(g, weight(g, bits=8).values().astype(np.float32)), quantize="int4").bits == 8


@pytest.mark.slow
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
    result = fuser.fuse(tmp_path / "m.onnx", target="fuser")
    assert [each.from_float for each in result.report.weights] == ["recovered"]
    assert_close(run(result.model, case.feeds), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(EXPORTS))
def test_real_exports_come_back_from_floats(name):
    model = onnx.load(EXPORTS[name])
    explain = partial(fuser.explain, target="fuser", skip="layers")
    chains = [each for each in explain(model).weights if each.status == "fused"]
    found = [each for each in explain(folded(model)).weights if each.from_float]
    assert [(each.k, each.n, each.bits) for each in found] == [(each.k, each.n, each.bits) for each in chains]
    assert all(each.proof for each in found)


@pytest.mark.parametrize(
    ("dtype", "large"), [(np.float32, 1e8), (np.float16, 3e3), (ml_dtypes.bfloat16, 300)]
)
@pytest.mark.parametrize("alike", [False, True], ids=["various", "alike"])
def test_small_values_do_not_vanish_beside_a_large_one(g, dtype, large, alike):
    matrix = g.rng.uniform(-1, 1, (N, 1 if alike else K)) * np.ones(K)
    matrix[:, 5::16] = large * g.rng.uniform(1, 2, (N, 1))
    found = fuser.explain(times(g, matrix.astype(dtype)).model, target="fuser", accuracy="int8").weights
    # Columns that are alike can be sorted into groups of their own, which loses nothing.
    assert [each.proof for each in found] == ["bit-exact"] * alike


def test_a_table_of_whole_numbers_stays_whole(g, target):
    table = (3 * g.rng.integers(0, 15, (300, 32)) + 1).astype(np.float32)
    case = g.case(g.Gather(table, g.input(np.arange(300))))
    assert recovered(case, target=target).proof == "bit-exact"


def on_a_grid(g, **sizes):
    return weight(g, **sizes).values().astype(np.float32)


def test_a_target_that_would_be_slower_keeps_the_floats_and_names_what_would_gain(g):
    case = times(g, on_a_grid(g, n=256, k=256, bits=4, block=32))
    report = stays_float(case)
    assert any("--target fuser or --accuracy int8 would gain" in note for note in report.notes)
    assert {"--target fuser", "--accuracy int8"} <= {each.options for each in report.suggestions}
    for options in ({"target": "fuser"}, {"accuracy": "int8"}):
        (found,) = fuser.explain(case.model, **options).weights
        assert found.from_float == "recovered"


@pytest.mark.parametrize(("bits", "block"), [(2, 32), (8, 32), (4, 16)])
def test_int8_products_that_are_slow_on_many_rows_keep_the_floats(g, bits, block):
    codes = g.rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (256, 256))
    scales = g.rng.uniform(0.01, 0.02, (256, 256 // block)).repeat(block, 1)
    case = times(g, (codes * scales).astype(np.float32))
    for options in ({}, {"accuracy": "int8"}):
        assert any("; --target fuser would gain" in note for note in stays_float(case, **options).notes)
    assert fuser.explain(case.model, target="fuser").count("fused") == 1


def test_padding_that_would_slow_many_rows_keeps_the_floats(g):
    case = times(g, on_a_grid(g, k=96, block=24))
    assert any("; --target fuser --accuracy int8 would gain" in note for note in stays_float(case).notes)
    stays_float(case, target="fuser")
    stays_float(case, accuracy="int8")
    assert fuser.explain(case.model, target="fuser", accuracy="int8").count("fused") == 1


def test_an_embedding_is_recovered_only_beside_a_faster_product(g, target):
    table = g.constant(on_a_grid(g, n=96))
    rows = g.Gather(table, g.input(np.arange(5)))
    stays_float(g.case(rows), target=target)
    tied = g.case(g.MatMul(rows, g.Transpose(table)))
    if target == "fuser":
        assert stored_bytes(fused(tied, 2, target=target).model) < stored_bytes(tied.model) / 4
    else:
        stays_float(tied)


@pytest.mark.parametrize("other", ["output", "Add", "embedding of indices"])
def test_a_matrix_that_must_stay_is_not_stored_twice(g, other):
    matrix = g.constant(on_a_grid(g, n=K))
    second = {
        "output": lambda: g.Transpose(matrix),
        "Add": lambda: g.Add(g.x(K, K), matrix),
        "embedding of indices": lambda: g.cast(g.cast(g.Gather(matrix, g.input([1])), np.int64), np.float32),
    }[other]()
    report = stays_float(g.case(g.Gemm(g.x(3, K), matrix, transB=1), second), target="fuser")
    assert any("the file would grow" in note for note in report.notes)
