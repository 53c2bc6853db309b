"""The ai.fuser operators inside onnxruntime."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import fuser
from fuser.formats import ACCURACIES, ALL_BITS, ZERO_POINTS
from fuser.kernels.reference import dequantize
from tests.kernels.weights import (
    INFERS_LATER_OUTPUTS,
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

pytestmark = needs_native
DATA = Path(__file__).parent / "data"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("scale_type", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("accuracy", ACCURACIES)
@pytest.mark.parametrize("split_k", [None, 3])
def test_members_share_one_node(dtype, scale_type, accuracy, split_k):
    members = [random_weight(n, 200, 4, 64, "packed", scale_type, bias=True) for n in (21, 160, 7, 16)]
    runner = session(tiled_model(*members, dtype=dtype, accuracy=accuracy, split_k=split_k), threads=2)
    for shape in ((2, 2, 200), (3, 50, 200)):
        a = activations(*shape, dtype=dtype)
        for member, actual in zip(members, runner.run(None, {"a": a}), strict=True):
            assert actual.dtype == dtype
            assert error(actual, member.product(a)) < tolerance(accuracy, dtype)


@pytest.mark.parametrize("isa", sorted({name.partition("-")[0] for name in NATIVE}))
def test_the_environment_pins_the_operator_too(isa, monkeypatch):
    monkeypatch.setenv("ONNX_FUSER_ISA", isa)
    weight, a = random_weight(48, 256, 2, 16, "float"), activations(3, 256)
    (actual,) = run(tiled_model(weight), {"a": a})
    np.testing.assert_array_equal(actual, weight.prepare(isa)(a))


@pytest.mark.parametrize("shape", [(40,), (0, 40), (2, 0, 40), (1, 2, 1, 40)])
def test_any_rank_and_no_rows(shape):
    weight, a = random_weight(5, 40), activations(*shape)
    (actual,) = run(tiled_model(weight), {"a": a})
    np.testing.assert_allclose(actual, weight.product(a).astype(np.float32), atol=1e-5, strict=True)


def test_a_bias_left_out_by_an_empty_name():
    weight, a = random_weight(5, 40), activations(2, 40)
    model = tiled_model(weight)
    model.graph.node[0].input.append("")
    assert error(run(model, {"a": a})[0], weight.product(a)) < tolerance("exact")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_types_and_shapes_are_inferred_through_both_operators(dtype):
    weight = random_weight(20, 40)
    model = gather_model(weight, dtype=dtype)
    model.graph.node.extend(tiled_model(weight, weight, dtype=dtype).graph.node)
    model.graph.node[0].output[0] = "a"
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("ids", 7, ["batch", None, 3]))
    model.graph.node[1].input[1] = "pair"
    model.graph.initializer.extend(tiled_model(weight, weight).graph.initializer)
    model.graph.initializer[1].name = "pair"
    model.graph.output[0].name = "y1" if INFERS_LATER_OUTPUTS else "y0"
    runner = session(model)
    batch, unknown, *sizes = runner.get_outputs()[0].shape
    assert (batch, sizes) == ("batch", [3, 20])
    assert not isinstance(unknown, int)
    ids = np.arange(6).reshape(1, 2, 3)
    expected = weight.product(weight.dense()[ids].astype(dtype))
    assert error(runner.run(None, {"ids": ids})[0], expected) < tolerance("exact", dtype)


def test_concurrent_runs():
    runner = session(tiled_model(random_weight(256, 512), accuracy="int8", split_k=2), threads=2)
    feeds = [{"a": activations(m, 512, seed=seed)} for seed, m in enumerate((1, 5, 90, 2) * 12)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda feed: runner.run(None, feed), feeds))
    for feed, actual in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(actual, runner.run(None, feed))


@pytest.mark.parametrize(("bits", "zero_point"), list(itertools.product(ALL_BITS, ZERO_POINTS)))
@pytest.mark.parametrize(("index_type", "dtype"), [("int64", "float32"), ("int32", "float16")])
def test_gather_gives_the_dequantized_rows(bits, zero_point, index_type, dtype):
    weight = random_weight(35, 75, bits, 32, zero_point, dtype)
    dense = dequantize(weight.b, weight.scales, weight.zero_points, k=75, bits=bits, block_size=32)
    np.testing.assert_allclose(dense, weight.dense(), rtol=1e-6)
    runner = session(gather_model(weight, index_type, dtype))
    for ids in ([[0, 34, 16], [-1, -35, 15]], 7, []):
        ids = np.array(ids, index_type)
        np.testing.assert_array_equal(
            runner.run(None, {"ids": ids})[0], dense[ids].astype(dtype), strict=True
        )


def test_gather_converts_every_float16_and_rounds_to_even():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    ties = np.append((finite[1:] + finite[:-1]) / 2, np.float32([65520, 1e9]))
    for scales in (halves, np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])):
        weight = random_weight(len(scales), 1, 2, 16)
        weight.b[:], weight.scales = 3, scales[:, None]  # a weight is its scale
        (actual,) = run(gather_model(weight, dtype="float16"), {"ids": np.arange(weight.n)})
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(actual[:, 0], scales.astype(np.float16))


def test_a_stored_model_of_layout_version_1_still_runs():
    """An embedding, tied to the first of two projections."""
    stored = np.load(DATA / "tiled_v1.npz")
    actual = fuser.session(DATA / "tiled_v1.onnx").run(["y0", "y1"], {"ids": stored["ids"]})
    for name, result in zip(("y0", "y1"), actual, strict=True):
        assert error(result, stored[name]) < tolerance("exact")


def test_options_can_be_used_twice_and_the_library_registered_directly():
    model = tiled_model(random_weight(5, 40)).SerializeToString()
    reused, direct = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    direct.register_custom_ops_library(fuser.ops_library_path())
    runners = [fuser.session(model, reused), fuser.session(model, reused), fuser.session(model, direct)]
    runners.append(onnxruntime.InferenceSession(model, direct))
    del reused, direct
    first, *others = (runner.run(None, {"a": activations(40)}) for runner in runners)
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_a_missing_file_is_one_line(tmp_path):
    with pytest.raises(fuser.FuserError, match=r"^onnxruntime cannot load [^\n]*absent.onnx[^\n]*\Z"):
        fuser.session(tmp_path / "absent.onnx")
