"""The layer operators say what is wrong with a node, and infer the shapes of one that is right."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from fuser import FuserError
from tests.kernels.layers import attention_model, layer_model
from tests.kernels.weights import INFERS_LATER_OUTPUTS, needs_native
from tests.running import run, session

pytestmark = needs_native
ERRORS = (FuserError, Fail, InvalidArgument)
FORM = {"heads": 4, "kv_heads": 2, "scale": 1.0}


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


X = zeros(2, 3, 8)
INPUTS = {"q": zeros(2, 3, 32), "k": zeros(2, 2, 3, 8), "v": zeros(2, 3, 10)}
INPUTS |= {"past_key": zeros(2, 2, 4, 8), "past_value": zeros(2, 2, 4, 5)}


def lengths(past, total):
    return {"past_lengths": np.array(past), "total_length": np.array(total)}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Norm", [X, zeros(7)], {}, r"gain must be \[8\], got shape \[7\]"),
        ("Norm", [X, None, None, zeros(3, 8)], {}, r"residual must be \[2, 3, 8\]"),
        ("Norm", [zeros()], {}, "X must be of one axis or more"),
        ("Norm", [X], {"epsilon": 1}, "epsilon is missing or is not a float"),
        ("Norm", [X], {"centred": 2}, "centred must be from 0 to 1"),
        ("Activation", [X], {"function": "tanh"}, "function must be one of silu, gelu"),
        ("Activation", [X, zeros(8)], {"function": "relu"}, r"up must be \[2, 3, 8\]"),
        ("Activation", [X, X], {"function": "relu", "halves": 1}, "no input up"),
        ("Activation", [zeros(3)], {"function": "relu", "halves": 2}, "X must be even"),
        ("Rotary", [X, X, X], {"width": 7}, "width must be even"),
        ("Rotary", [X, zeros(5), zeros(5)], {"width": 10}, "width must be from 2 to 8"),
        ("Rotary", [X, zeros(3), zeros(3)], {"width": 8}, "cos must be 4 or 8"),
        (
            "Rotary",
            [X, X, zeros(8)],
            {"width": 8},
            "sin must be of the type, the rank and the last axis of cos",
        ),
        ("Rotary", [X[:1], X, X], {"width": 8}, r"cos must be able to broadcast to \[1, 3, 8\]"),
        ("Rotary", [X, *[zeros(8, dtype="int8")] * 2], {"width": 8}, "cos must be float32 or float16"),
    ],
)
def test_a_bad_rowwise_node(op_type, inputs, attributes, message):
    with pytest.raises(ERRORS, match=message):
        run(*layer_model(op_type, {f"x{i}": x for i, x in enumerate(inputs)}, ["float32"], **attributes))


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ({}, {"scale": None}, "scale is missing"),
        ({}, {"kv_heads": 3}, "multiple of kv_heads"),
        ({}, {"window": 2}, "a window needs causal=1"),
        ({"q": zeros(2, 3, 30)}, {}, r"Q must be \[2, tokens, 4 \* size\]"),
        ({"k": zeros(1, 2, 3, 8)}, {}, r"K must be \[2, "),
        ({"k": zeros(2, 2, 3, 9)}, {}, "K must be of Q's head size, 8"),
        ({"v": zeros(2, 4, 10)}, {}, "V must be as long as K, 3"),
        ({"past_value": zeros(2, 2, 3, 5)}, {}, r"past_value must be \[2, 2, 4, 5\]"),
        ({"past_value": None}, {}, "must come together"),
        ({"bias": zeros(1, 1, 3, 8)}, {}, r"bias must be of four axes that broadcast to \[2, 4, 3, 7\]"),
        ({"bias": zeros(1, 1, 3, 6)}, {"crop": 1}, "bias must be of four axes"),
        ({"keep": zeros(1, 2, 3, 7, dtype=bool)}, {}, "keep must be able to broadcast"),
        ({"sinks": zeros(2)}, {}, r"sinks must be \[4\]"),
        ({"cos": X, "sin": X}, {}, "need a rotary_width"),
        ({}, {"rotary_width": 8}, "cos is missing"),
        ({"past_lengths": np.array([1])}, {}, "must come together"),
        (lengths([5], 20), {}, "past_lengths must be from 0 to 4, got 5"),
        (lengths([1, 4], 6), {}, "past_lengths must be from 0 to 3, got 4"),
        (lengths([-1], 6), {}, "past_lengths must be from 0"),
        (lengths([1, 1, 1], 6), {}, r"past_lengths must be \[1\] or \[2\]"),
        (lengths([0], 2), {}, "total_length must be from 3"),
    ],
)
def test_a_bad_attention(inputs, attributes, message):
    with pytest.raises(ERRORS, match=message):
        run(*attention_model(INPUTS | inputs, **FORM | attributes))


@pytest.mark.skipif(not INFERS_LATER_OUTPUTS, reason="this onnxruntime is only told first outputs")
def test_shapes_are_inferred():
    def shapes(model_and_feed):
        return [output.shape for output in session(model_and_feed[0]).get_outputs()]

    assert shapes(attention_model(INPUTS, True, **FORM)) == [[2, 3, 20], [2, 2, 7, 8], [2, 2, 7, 5]]
    assert isinstance(shapes(attention_model(INPUTS | lengths([1], 4), True, **FORM))[1][2], str)
    assert shapes(layer_model("Norm", {"x": X}, ["float32"] * 2, True)) == [[2, 3, 8]] * 2
    assert shapes(layer_model("Activation", {"x": X}, ["float32"], True, function="silu", halves=1)) == [
        [2, 3, 4]
    ]
    assert shapes(layer_model("Rotary", {"x": X, "c": X, "s": X}, ["float32"], True, width=8)) == [[2, 3, 8]]
