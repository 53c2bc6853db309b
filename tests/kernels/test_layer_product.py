"""TiledLayerMatMul and TiledConv against their numpy references, on every instruction set that runs."""

import itertools

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from fuser import FuserError
from fuser.formats import ACCURACIES
from fuser.kernels import layers
from tests.kernels.layers import conv_model, product_model
from tests.kernels.weights import activations, error, needs_native, random_weight, tolerance
from tests.running import assert_close, run

pytestmark = needs_native
K = 200
LAYERS = [
    ((48, 21, 7), ["gain"], {"norm": "rms", "epsilon": 1e-5}),
    ((21, 7), ["bias", "gain", "shift"], {"norm": "layer", "offset": 0.5, "function": "gelu"}),
    ((150,), ["bias", "residual"], {}),
    ((300, 300), ["gain"], {"norm": "rms", "floor": 3.0, "function": "silu", "alpha": 1.5, "gated": 1}),
    ((21, 21), ["bias", "residual"], {"function": "gelu_tanh", "gated": 1}),
    ((33, 33), [], {"norm": "none", "function": "none", "gated": 1}),
    ((40,), ["residual"], {"function": "relu"}),
]


def case(m, widths, given, dtype="float32"):
    members = [random_weight(n, K, dtype="bfloat16", seed=seed) for seed, n in enumerate(widths)]
    inputs = {
        "bias": activations(sum(widths), dtype=dtype, seed=2),
        "gain": activations(K, seed=3),
        "shift": activations(K, seed=4),
        "residual": activations(1, m, widths[0], dtype=dtype, seed=5),
    }
    return members, {"a": activations(1, m, K, dtype=dtype) + 0.5} | {name: inputs[name] for name in given}


@pytest.mark.slow
@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("accuracy", ACCURACIES)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_parts_of_a_layer(accuracy, dtype):
    for (widths, given, form), (m, split_k) in itertools.product(LAYERS, [(1, None), (5, 3), (150, None)]):
        members, inputs = case(m, widths, given, dtype)
        model = product_model(members, inputs, True, accuracy=accuracy, split_k=split_k, **form)
        wide = {name: x.astype(np.float32) for name, x in inputs.items()}
        expected = layers.layer_matmul(members=[w.dense() for w in members], **wide, **form)
        # A gate multiplies two products, and so adds their errors.
        limit = tolerance(accuracy, dtype) * (1 + form.get("gated", 0))
        for y, threaded, wanted in zip(run(*model), run(*model, threads=3), expected, strict=True):
            assert error(y, wanted) < limit, form
            np.testing.assert_array_equal(y, threaded, strict=True)


@pytest.mark.parametrize("accuracy", ACCURACIES)
def test_nan_reaches_its_own_row_and_no_rows_give_none(accuracy):
    form = {"accuracy": accuracy, "norm": "rms", "function": "relu", "gated": 1}
    members, inputs = case(3, (21, 21), ["residual"])
    inputs["a"][0, 1, 7] = np.nan
    (y,) = run(*product_model(members, inputs, **form))
    np.testing.assert_array_equal(np.isnan(y[0]).sum(-1), [0, 21, 0])
    assert run(*product_model(*case(0, (21, 21), ["residual"]), **form))[0].shape == (1, 0, 21)


@pytest.mark.parametrize(
    ("widths", "inputs", "form", "message"),
    [
        ((16, 17), {}, {"gated": 1}, "two equal entries in N"),
        ((16,), {}, {"norm": "batch"}, "norm must be one of none, rms, layer"),
        ((16,), {"gain": activations(K)}, {}, "gain and shift need a norm"),
        ((16,), {"shift": activations(K - 1)}, {"norm": "rms"}, r"shift must be \[200\]"),
        ((16,), {"residual": activations(2, 16)}, {}, r"residual must be \[1, 2, 16\]"),
        ((16, 16), {"residual": activations(1, 2, 16)}, {}, "a residual needs a node of one output"),
        ((16, 16), {"bias": activations(16)}, {"gated": 1}, r"bias must be \[32\]"),
    ],
)
def test_a_bad_node(widths, inputs, form, message):
    members, plain = case(2, widths, [])
    with pytest.raises((FuserError, Fail, InvalidArgument), match=message):
        run(*product_model(members, plain | inputs, **form))


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("first", [0, 1])
def test_a_convolution(first):
    weight, bias = random_weight(21, 2 * 3 * 9), activations(21, seed=2)
    x = activations(2, 9, 6, 11) if first else activations(2, 6, 11, 9)
    form = {"kernel_shape": [2, 3], "strides": [1, 2], "dilations": [2, 1], "pads": [1, 0, 0, 3]}
    form |= {"channels_first": first, "function": "gelu"}
    (y,) = run(*conv_model(weight, x, bias, **form))
    assert_close(y, layers.conv(x, weight.dense(), bias, **form))
