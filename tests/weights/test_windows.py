"""Convolutions along one axis, and patch embeddings, as products."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import fuser
from tests.graphs import Graph
from tests.running import assert_close, run
from tests.weights.checking import assert_settled, left, operators, preserved

N, NARROW = 256, 48
CONVS = {
    "padded": ((24, 3), (11,), {"pads": [1, 1]}),
    "strided": ((16, 3), (12,), {"strides": [2]}),
    "dilated": ((20, 4), (15,), {"dilations": [3], "pads": [7, 2], "strides": [2]}),
    "wide": ((160, 2), (9,), {"strides": [3], "auto_pad": "VALID"}),
    "upper": ((16, 4), (5,), {"auto_pad": "SAME_UPPER"}),
    "lower": ((16, 4), (5,), {"auto_pad": "SAME_LOWER"}),
    "tubes": ((3, 2, 4, 3), (4, 4, 7), {"strides": [2, 4, 3], "pads": [0, 1, 0, 0, 0, 2]}),
    "patches": ((3, 4, 4), (9, 14), {"strides": [4, 4]}),
}


def kernel(g, *shape, dtype=np.float32, n=N):
    codes = g.rng.integers(-127, 128, (n, *shape), np.int8)
    return g.DequantizeLinear(codes, g.rng.uniform(0.001, 0.002, n).astype(dtype), axis=0)


def signal(g, channels, *space, dtype=np.float32):
    return g.input(g.normal(2, channels, *space, dtype=dtype), ["batch", channels, *"dhw"[: len(space)]])


def one_conv(g, name, dtype=np.float32):
    shape, space, attributes = CONVS[name]
    x = signal(g, shape[0], *space, dtype=dtype)
    return g.case(g.Conv(x, kernel(g, *shape, dtype=dtype), g.normal(N, dtype=dtype), **attributes))


def front_end(g):
    """As Whisper's, with tokens first in the end."""
    x = g.Gelu(g.Conv(signal(g, 24, 21), kernel(g, 24, 3, n=NARROW), g.normal(NARROW), pads=[1, 1]))
    x = g.Gelu(g.Conv(x, kernel(g, NARROW, 3, n=NARROW), g.normal(NARROW), pads=[1, 1], strides=[2]))
    return g.case(g.Transpose(x, perm=[0, 2, 1]))


@pytest.mark.parametrize("name", CONVS)
def test_a_conv_is_a_product_that_reads_its_own_windows(g, name):
    case = one_conv(g, name)
    result = preserved(case, target="fuser")
    assert set(operators(result.model)) == {"TiledConv", "Transpose"}
    assert_settled(result, target="fuser")
    expected = run(case.model, case.feeds)
    for back in (fuser.unfuse(result.model), fuser.fuse(result.model)):
        assert all(node.domain != "ai.fuser" for node in back.model.graph.node)
        assert_close(run(back.model, case.feeds), expected)


@pytest.mark.parametrize("name", ["dilated", "wide"])
def test_in_float16(g, name):
    assert operators(preserved(one_conv(g, name, np.float16), target="fuser").model)["TiledConv"] == 1


def test_activations_are_taken_in_and_transposes_cancel(g):
    assert operators(preserved(front_end(g), target="fuser").model) == {"TiledConv": 2, "Identity": 1}


@pytest.mark.parametrize("counted", [False, True])
def test_patches_become_tokens_with_no_transpose(g, counted):
    image = signal(g, 3, 8, 12)
    x, shape = g.Conv(image, kernel(g, 3, 4, 4), strides=[4, 4]), [0, N, -1]
    if counted:
        high, wide = (g.Div(g.Shape(image, start=axis, end=axis + 1), [4]) for axis in (2, 3))
        shape = g.Concat([0, N], g.Mul(high, wide), axis=0)
    case = g.case(g.Relu(g.Transpose(g.Reshape(x, shape), perm=[0, 2, 1])))
    found = operators(preserved(case, target="fuser").model)
    assert (found["TiledConv"], found["Transpose"]) == (1, 0)


def test_a_result_that_is_also_read_with_channels_first_stays_right(g):
    x = g.Conv(signal(g, 16, 9), kernel(g, 16, 3), pads=[1, 1])
    case = g.case(g.Add(x, g.Conv(g.Gelu(x), kernel(g, N, 3), pads=[2, 0])), x)
    assert operators(preserved(case, target="fuser").model)["TiledConv"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(0, 16, 5), (1, 16, 3), (3, 16, 400), (1, 16, 2)], ids=str)
def test_it_runs_at_the_sizes_that_the_conv_does(g, shape):
    case = one_conv(g, "strided")
    model, feed = fuser.fuse(case.model, target="fuser").model, dict.fromkeys(case.feeds, g.normal(*shape))
    if shape[-1] < 3:
        for each in (case.model, model):
            with pytest.raises((Fail, InvalidArgument)):
                run(each, feed)
    else:
        assert_close(run(model, feed), run(case.model, feed))


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["int4", "int8"])
def test_a_float_kernel_gets_eight_bits(g, quantize):
    case = g.case(g.Conv(signal(g, 32, 40), g.normal(N, 32, 3), pads=[1, 1]))
    result = fuser.fuse(case.model, target="fuser", quantize=quantize, accuracy="int8", check=True)
    assert [weight.bits for weight in result.report.weights] == [8]
    assert_close(run(result.model, case.feeds), run(case.model, case.feeds), 0.02)
    assert operators(fuser.fuse(case.model, quantize=quantize).model) == {"Conv": 1}


def test_int8_accuracy_keeps_the_faint_edges_of_a_bright_image(g):
    half = g.rng.integers(-127, 128, (N, 3, 4, 2), np.int8)
    edges = g.DequantizeLinear(np.concatenate([half, -half], -1), np.full(N, 0.01, np.float32), axis=0)
    image = g.input(1 + g.normal(2, 3, 16, 16) / 200, ["batch", 3, "h", "w"])
    case = g.case(g.Conv(image, edges, strides=[4, 4]))
    result = fuser.fuse(case.model, target="fuser", accuracy="int8")
    assert operators(result.model)["TiledConv"] == 1
    assert_close(run(result.model, case.feeds), run(case.model, case.feeds), 0.01)
    again = fuser.fuse(result.model, target="fuser", accuracy="int8")
    assert_close(run(again.model, case.feeds), run(result.model, case.feeds), 0)
    found = [(x.status, x.accuracy) for each in (result, again) for x in each.report.weights]
    assert found == [("fused", "int16"), ("kept", "int16")]


@pytest.mark.parametrize(
    ("shape", "attributes", "target", "words"),
    [
        ((16, 3), {}, "onnxruntime", "--target fuser"),
        ((8, 3), {"group": 2}, "fuser", "grouped"),
        ((16, 3), {"strides": [2], "auto_pad": "SAME_UPPER"}, "fuser", "auto_pad"),
        ((1, 64), {}, "fuser", "one channel"),
        ((2, 3, 3), {}, "fuser", "3x3"),
    ],
)
def test_other_convs_are_left(g, shape, attributes, target, words):
    x = g.x(1, shape[0] * attributes.get("group", 1), *[70] * len(shape[1:]))
    case = g.case(g.Conv(x, kernel(g, *shape), **attributes))
    assert words in left(case, "unsupported-consumer", target=target).message


def test_a_narrow_conv_with_channels_first_is_left(g):
    case = g.case(g.Conv(signal(g, 16, 9), kernel(g, 16, 3, n=NARROW)))
    assert "narrow" in left(case, "unsupported-consumer", target="fuser").message


@pytest.mark.slow
def test_a_stored_one_keeps_its_meaning():
    stored, case = onnx.load(Path(__file__).parents[1] / "models/data/conv_v1.onnx"), front_end(Graph())
    assert operators(stored)["TiledConv"] == 2
    for model in (stored, fuser.unfuse(stored).model, fuser.fuse(stored, target="fuser").model):
        assert_close(run(model, case.feeds), run(case.model, case.feeds))
