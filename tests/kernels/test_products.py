"""Every kernel that runs here, against a float64 product and onnxruntime's MatMulNBits."""

import itertools
import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from fuser.formats import ACCURACIES, ALL_BITS, ZERO_POINTS, pack_bits
from fuser.kernels import matmul_nbits
from tests.kernels.weights import (
    NATIVE,
    activations,
    error,
    needs_native,
    random_weight,
    stock_product,
    tolerance,
)

KERNELS = [("numpy", "exact"), *itertools.product(NATIVE, ACCURACIES)]
every_kernel = pytest.mark.parametrize(("backend", "accuracy"), KERNELS)
every_native_kernel = pytest.mark.parametrize(("backend", "accuracy"), KERNELS[1:])


@every_kernel
def test_every_form_at_every_height_of_register_tile(backend, accuracy):
    forms = itertools.product(ALL_BITS, (16, 32, 128), ZERO_POINTS, ("float32", "float16"))
    for seed, (bits, block_size, zero_point, dtype) in enumerate(forms):
        block_size = 64 if block_size * bits % 32 else block_size
        weight = random_weight(37, 300, bits, block_size, zero_point, dtype, bias=seed % 3 == 0, seed=seed)
        prepared, a = weight.prepare(backend), activations(13, 300, dtype=dtype, seed=seed)
        expected = weight.product(a)
        for m in (1, 2, 3, 4, 5, 6, 13):
            actual = prepared(a[:m], accuracy=accuracy)
            assert actual.dtype == dtype
            assert error(actual, expected[:m]) < tolerance(accuracy, dtype), (bits, block_size, zero_point, m)


@every_kernel
@pytest.mark.parametrize(
    ("m", "n", "k", "block_size"),
    [
        (9, 1, 1, 16),
        (8, 2, 33, 16),
        (3, 16, 31, 32),
        (2, 17, 5, 256),
        (301, 150, 70, 32),  # several blocks of rows and strips of tiles
        (15, 33, 1700, 64),  # several panels deep
        (15, 20, 5000, 4096),  # a block deeper than a panel
    ],
)
@pytest.mark.parametrize("bits", [4, 5])
def test_ragged_shapes(backend, accuracy, m, n, k, block_size, bits):
    block_size = max(block_size, 32 * (bits % 2))
    weight, a = random_weight(n, k, bits, block_size, "packed", bias=True), activations(m, k)
    assert error(weight.prepare(backend)(a, accuracy=accuracy), weight.product(a)) < tolerance(accuracy)


@pytest.mark.parametrize("backend", ["numpy", *NATIVE])
@pytest.mark.parametrize(("bits", "zero_point"), [(2, "none"), (4, "packed"), (4, "float"), (8, "packed")])
def test_exact_agrees_with_onnxruntime(backend, bits, zero_point):
    weight, a = random_weight(21, 150, bits, 32, zero_point, bias=True), activations(2, 5, 150)
    assert error(weight.prepare(backend)(a), stock_product(weight, a)) < tolerance("exact")


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("block_size", [32, 128])
def test_int8_errs_no_more_than_level_4(backend, block_size):
    weight, a = random_weight(128, 512, 4, block_size, "packed"), activations(32, 512)
    ours, theirs = weight.prepare(backend)(a, accuracy="int8"), stock_product(weight, a, level=4)
    expected = weight.product(a)
    assert error(ours, expected) < tolerance("int8")
    if error(theirs, expected) > tolerance("exact"):  # level 4 is only a permission
        assert error(ours, expected) < 1.05 * error(theirs, expected)


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize(("bits", "block_size"), [(4, 32), (4, 128), (2, 16), (8, 256)])
def test_int16_survives_an_outlier_that_int8_does_not(backend, bits, block_size):
    weight, a = random_weight(64, 1024, bits, block_size, "packed"), activations(8, 1024)
    a[:, 77] = 1000
    prepared, expected = weight.prepare(backend), weight.product(a)
    fine, coarse = (error(prepared(a, accuracy=accuracy), expected) for accuracy in ("int16", "int8"))
    assert fine < 1e-4
    assert coarse > 50 * fine


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize(("bits", "block_size"), [(4, 32), (4, 128), (2, 16), (8, 256)])
def test_int16_rounds_an_activation_by_a_share_of_its_largest_neighbour(backend, bits, block_size):
    """An outlier whose weights are zero coarsens its neighbours, and adds nothing to the result."""
    weight, a = random_weight(64, 1024, bits, block_size, "none"), activations(8, 1024)
    a[:, 64] = 1000
    block, byte = 64 // block_size, 64 % block_size * bits // 8
    weight.b[:, block, byte] = weight.b[:, block, byte] >> bits << bits | 1 << (bits - 1)
    assert not weight.dense()[:, 64].any()
    actual, expected = weight.prepare(backend)(a, accuracy="int16"), weight.product(a)
    largest = np.abs(a).reshape(8, -1, 32).max(axis=2).repeat(32, axis=1)
    assert (np.abs(actual - expected) <= largest / 64000 @ np.abs(weight.dense()).T).all()
    assert error(actual, expected) > 1e-4


@every_native_kernel
@pytest.mark.parametrize("bits", ALL_BITS)
def test_extreme_codes_and_activations_do_not_overflow(backend, accuracy, bits):
    for byte, zero_byte, sign in itertools.product((0, 255), (0, 255), (-1, 1)):
        weight = random_weight(16, 256, bits, 256, "packed")
        weight.b[:], weight.zero_points[:] = byte, zero_byte
        a = np.full((2, 256), sign * 127, np.float32)
        a[1, 1::32] = sign * 126.5  # the largest remainder
        actual = weight.prepare(backend)(a, accuracy=accuracy)
        # Where the code is the zero point, two float32 sums of this size cancel.
        rounding = 2**-24 * 256 * 127 * 2**bits * np.abs(weight.scales).max()
        np.testing.assert_allclose(actual, weight.product(a), rtol=tolerance(accuracy), atol=rounding)


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize(("bits", "block_size"), [(5, 32), (5, 128), (6, 32), (6, 64)])
def test_no_sum_of_narrow_codes_overflows_however_flat_the_activations(backend, bits, block_size):
    """The rows go from one large value in each 32 to nothing but large ones."""
    a = np.where(np.arange(128) % 32, np.linspace(0, 1, 100)[:, None], 1).astype(np.float32)
    for byte, sign in itertools.product((0, 255), (-1, 1)):
        weight = random_weight(16, 128, bits, block_size)
        weight.b[:], weight.scales[:] = byte, 1
        actual, step = weight.prepare(backend)(sign * a, accuracy="int8"), 1 / 60
        np.testing.assert_allclose(actual, weight.product(sign * a), atol=128 * 2 ** (bits - 1) * step / 2)


@every_kernel
@pytest.mark.parametrize("zero_point", ["none", "packed", "float"])
@pytest.mark.parametrize("bits", ALL_BITS)
def test_codes_close_to_their_zero_point_do_not_cancel(backend, accuracy, bits, zero_point):
    weight, a = random_weight(16, 4096, bits, 128, zero_point), np.abs(activations(1, 4096)) / 10 + 0.9
    zero = 2 ** (bits - 1) if zero_point == "none" else 2**bits - 2
    codes = np.full((16, 32, 128), zero, np.uint8)
    codes[:, ::8, 0] += 1
    weight.b = pack_bits(codes, bits)
    if weight.zero_points is not None:
        weight.zero_points[:] = pack_bits(codes[..., 1], bits) if zero_point == "packed" else zero + 2**-12
    assert error(weight.prepare(backend)(a, accuracy=accuracy), weight.product(a)) < tolerance(accuracy)


@every_kernel
@pytest.mark.parametrize("magnitude", [0, 1e-36, 1e-30, 1e25, 1e35])
def test_activations_of_any_magnitude(backend, accuracy, magnitude):
    weight, a = random_weight(20, 64, 8), activations(3, 64) * np.float32(magnitude)
    actual = weight.prepare(backend)(a, accuracy=accuracy)
    assert error(actual, weight.product(a)) < tolerance(accuracy) if magnitude else not actual.any()


@every_kernel
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_nan_and_inf_reach_their_own_row_as_ieee_has_them(backend, accuracy, dtype, special):
    weight, a = random_weight(40, 70, dtype=dtype), activations(5, 70, dtype=dtype)
    a[3, 69] = special
    actual = weight.prepare(backend)(a, accuracy=accuracy)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(actual[3], special * weight.dense()[:, 69])
    others = [0, 1, 2, 4]
    assert error(actual[others], weight.product(a[others])) < tolerance(accuracy, dtype)


@every_kernel
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_scale_that_is_not_finite_reaches_its_own_column(backend, accuracy, special):
    weight = random_weight(20, 64)
    weight.scales[7, 1] = special
    finite = np.isfinite(weight.prepare(backend)(activations(3, 64), accuracy=accuracy))
    np.testing.assert_array_equal(finite, np.broadcast_to(np.arange(20) != 7, (3, 20)))


@every_native_kernel
@pytest.mark.parametrize("split_k", [1, 2, 3, 7, 1000])
def test_split_k_is_right_and_the_same_on_any_threads(backend, accuracy, split_k, monkeypatch):
    weight, a = random_weight(19, 1100, 4, 128, "packed", bias=True), activations(7, 1100)
    results = []
    for threads in ("1", "3"):
        monkeypatch.setenv("ONNX_FUSER_THREADS", threads)
        results.append(weight.prepare(backend)(a, accuracy=accuracy, split_k=split_k))
    assert error(results[0], weight.product(a)) < tolerance(accuracy)
    np.testing.assert_array_equal(*results)


@needs_native
def test_split_k_adds_its_parts_first_to_last():
    weight = random_weight(1, 96)
    weight.b[:], weight.scales[:] = 0x99, 1  # every weight is 1
    a = np.zeros(96, np.float32)
    a[::32] = 2**25, -(2**25), 1  # in any other order the 1 is rounded away
    assert weight.prepare()(a, split_k=3) == [1]


@pytest.mark.slow
@needs_native
def test_more_rows_than_the_scratch_memory_holds():
    weight, a = random_weight(400, 2048), activations(400, 2048)
    a[399, 0] = np.nan  # only the last pass changes kernel
    actual = weight.prepare()(a, accuracy="int16", split_k=64)
    assert error(actual[:-1], weight.product(a[:-1])) < tolerance("int16")
    assert np.isnan(actual[-1]).all()


def test_one_weight_called_from_many_threads():
    prepared = random_weight(256, 512).prepare()
    inputs = [activations(m, 512, seed=m) for m in (1, 5, 40, 2) * 8]
    with ThreadPoolExecutor(4) as pool:
        for a, actual in zip(inputs, list(pool.map(prepared, inputs)), strict=True):
            np.testing.assert_array_equal(actual, prepared(a))


@needs_native
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_its_own_threads(monkeypatch):
    monkeypatch.setenv("ONNX_FUSER_THREADS", "2")
    prepared, a = random_weight(256, 512).prepare(), activations(40, 512)
    expected = prepared(a)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(prepared(a), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("backend", ["numpy", *NATIVE])
@pytest.mark.parametrize("name", ["mm", "mm2", "vm", "bmm"])
def test_migraphx_models_give_their_expected_values(shared_models, backend, name):
    folder, stem = shared_models / "migraphx", f"matmulnbits_{name}_test"
    graph = onnx.load(folder / f"{stem}.onnx").graph
    case = json.loads((folder / "expected.json").read_text())[f"{stem}.onnx"]
    inputs = {}
    for value in graph.input:
        kind = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        inputs[value.name] = np.array(case[value.name], dtype).reshape([d.dim_value for d in kind.shape.dim])
    (node,) = graph.node
    form = {a.name: a.i for a in node.attribute if a.name in ("bits", "block_size")}
    actual = matmul_nbits(*(inputs[name] for name in node.input), **form, backend=backend)
    assert error(actual.ravel(), np.array(case["c"])) < tolerance("exact")
