"""A malformed ai.fuser node gets an error from onnxruntime, never a crash."""

import random
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import fuser
from fuser import FuserError
from tests.kernels.layers import (
    attention_model,
    conv_model,
    layer_model,
    product_model,
    random_attention,
    stack_model,
)
from tests.kernels.weights import activations, gather_model, needs_native, random_weight, tiled_model
from tests.running import run, session

pytestmark = needs_native
WEIGHT = random_weight(20, 70, zero_point="packed", bias=True)
CODED = replace(random_weight(20, 70, bias=True), codebook=tuple(float(i**2 - 99) for i in range(16)))
FEED = {"a": activations(3, 70)}
RUN_ERRORS = (Fail, InvalidArgument)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layout_version": 4}, "layout_version 4 is unknown"),
        ({"layout_version": 3}, "4 bits need layout_version 1"),
        ({"bits": 6}, "6 bits need layout_version 3"),
        ({"bits": 5, "block_size": 16}, "block_size must be from 32"),
        ({"layout_version": None}, "layout_version is missing"),
        ({"K": 0}, "K must be from 1"),
        ({"K": 2**62}, "K must be from 1"),
        ({"K": "70"}, "K is missing or is not an integer"),
        ({"bits": 7}, "bits must be 2, 3, 4, 5, 6 or 8, got 7"),
        ({"bits": 2**32 + 4}, "bits must be 2, 3, 4, 5, 6 or 8"),
        ({"block_size": 48}, "power of two"),
        ({"block_size": 8}, "block_size must be from 16"),
        ({"tile_shape": [32, 8]}, r"tile_shape must be \[32, 16\]"),
        ({"zero_point": b"\xff\n"}, r"zero_point must be one of none, packed, float, got '\?\?'"),
        ({"scale_type": "float64"}, "scale_type must be one of"),
        ({"accuracy": "int4"}, "accuracy must be one of"),
        ({"N": 20}, "N is missing or is not a list"),
        ({"N": [-1]}, "N must be from 0"),
        ({"N": [10, 10]}, "N has 2 entries for 1 outputs"),
        ({"split_k": 0}, "split_k must be from 1"),
    ],
)
def test_a_bad_attribute_is_refused_at_load(changes, message):
    with pytest.raises(FuserError, match=f"TiledMatMulNBits 'layer': .*{message}"):
        session(tiled_model(WEIGHT, **changes))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("w", WEIGHT.blob()[:-1], "W must hold 2 tiles of 1008 bytes, got 2015"),
        ("w", np.zeros(0, np.uint8), "W must hold 2 tiles"),
        ("w", WEIGHT.blob().reshape(2, -1), "W must be uint8 with one axis"),
        ("bias", np.zeros(19, np.float32), r"bias must be \[20\]"),
        ("bias", np.zeros((), np.float32), r"bias must be \[20\]"),
        ("a", activations(3, 69), r"last axis of A must be K=70, got shape \[3, 69\]"),
        ("a", np.zeros((), np.float32), "last axis of A"),
    ],
)
def test_a_bad_size_is_refused_before_it_is_read(name, value, message):
    model = tiled_model(WEIGHT)
    for tensor in model.graph.initializer:
        if tensor.name == name:
            tensor.CopyFrom(numpy_helper.from_array(value, name))
    with pytest.raises(RUN_ERRORS, match=message):
        run(model, {"a": value} if name == "a" else FEED)


def test_inference_declares_no_output_that_the_node_lacks():
    model, _ = product_model([WEIGHT], FEED, shapes=True, N=[20] * 3000)
    with pytest.raises(FuserError, match="N has 3000 entries for 1 outputs"):
        session(model)


@pytest.mark.parametrize("ids", [[20], [-21], [0, 2**63 - 1], [-(2**63)]])
def test_an_index_out_of_range(ids):
    with pytest.raises(RUN_ERRORS, match="an index must be from -20 to 19"):
        run(gather_model(WEIGHT), {"ids": np.array(ids)})


def test_gather_checks_its_types():
    with pytest.raises(RUN_ERRORS, match="indices must be int32 or int64"):
        run(gather_model(WEIGHT, "int8"), {"ids": np.zeros(4, np.int8)})
    with pytest.raises(RUN_ERRORS, match="declared with a type other than output_type"):
        run(gather_model(WEIGHT, dtype="float16", output_type=1), {"ids": np.zeros(4, int)})
    with pytest.raises(FuserError, match="output_type must be 1"):
        session(gather_model(WEIGHT, output_type=11))


@pytest.mark.parametrize(
    ("shape", "ids", "message"),
    [
        ((2, 3, 70), [0, 4], "an index must be from -4 to 3, got 4"),
        ((2, 0, 70), [0, -(2**63)], "an index must be from -4 to 3"),
        ((2, 3, 70), [0.0, 1.0], "indices must be int32 or int64"),
        ((2, 3, 70), [0, 1, 2], r"indices must be able to broadcast with the batch axes of A \[2, 3, 70\]"),
        ((70,), [0], r"A must be \[..., M, 70\], got shape \[70\]"),
        ((2, 3, 69), [0], r"A must be \[..., M, 70\]"),
    ],
)
def test_a_stack_checks_its_inputs(shape, ids, message):
    with pytest.raises(RUN_ERRORS, match=message):
        run(*stack_model(WEIGHT, 4, activations(*shape), np.array(ids)))


@pytest.mark.parametrize(
    ("count", "message"), [(0, "matrices"), (3, "multiple of matrices=3"), (None, "matrices")]
)
def test_a_stack_checks_its_number_of_matrices(count, message):
    model, _ = stack_model(WEIGHT, count, FEED["a"], np.array(0))
    for load in (session, fuser.unfuse):
        with pytest.raises(FuserError, match=message):
            load(model)


def mutate(model, rng, kinds=("attribute",) * 4 + ("size", "bytes", "input", "output")):
    node, numbers = (
        model.graph.node[0],
        [-(2**63), -1, 0, 1, 2, 4, 8, 16, 17, 20, 32, 70, 96, 2**31, 2**63 - 1],
    )
    kind = rng.choice(kinds)
    if kind == "attribute":
        attribute = rng.choice(node.attribute)
        values = [
            rng.choice(numbers),
            rng.choices(numbers, k=rng.randint(1, 3)),
            0.5,
            "",
            "float",
            "float16",
            "bfloat16",
        ]
        attribute.CopyFrom(
            helper.make_attribute(attribute.name, rng.choices(values, [6, 3, 1, 1, 1, 1, 1])[0])
        )
    elif kind == "size":
        tensor = rng.choice(model.graph.initializer)
        values = np.resize(numpy_helper.to_array(tensor), rng.choice([0, 1, 19, 1008, 2015, 3024]))
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    elif kind == "bytes":
        tensor = rng.choice(model.graph.initializer)
        tensor.raw_data = rng.randbytes(len(tensor.raw_data))
    elif kind == "input":
        node.input[rng.randrange(len(node.input))] = rng.choice(["", *node.input])
    else:
        node.output.insert(rng.randint(0, 1), rng.choice(["", "extra"]))


def answers(model, feed):
    """Whether the model runs. If not, it must be refused with an error."""
    try:
        run(model, feed)
    except (FuserError, *RUN_ERRORS):
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("weight", [WEIGHT, CODED], ids=["version 1", "codebook"])
@pytest.mark.parametrize("gather", [False, True])
def test_seeded_mutations_give_an_answer_or_an_error(gather, weight):
    rng, outcomes = random.Random(5), []
    feed = {"ids": np.array([[0, 19]])} if gather else FEED
    for _ in range(300):
        model = gather_model(weight) if gather else tiled_model(weight, accuracy="int8", split_k=2)
        if rng.random() < 0.5:  # a known rank turns shape inference on
            for size in next(iter(feed.values())).shape:
                model.graph.input[0].type.tensor_type.shape.dim.add().dim_value = size
        for _ in range(rng.randint(1, 2)):
            mutate(model, rng)
        outcomes.append(answers(model, feed))
    assert outcomes.count(True) > 20
    assert outcomes.count(False) > 150


def small_model(kind, shapes):
    x = activations(2, 3, 20)
    if kind == "TiledStackMatMul":
        return stack_model(random_weight(20, 20), 4, x, np.array([[0], [-1], [2]]), shapes)
    if kind == "TiledConv":
        form = {"kernel_shape": [4], "strides": [2], "dilations": [1], "pads": [1, 2], "channels_first": 1}
        return conv_model(random_weight(20, 12), x, activations(20), shapes, function="relu", **form)
    if kind == "TiledLayerMatMul":
        inputs = {"a": x, "bias": activations(40), "gain": x[0, 0], "shift": x[0, 1], "residual": x}
        form = {"accuracy": "int8", "norm": "layer", "function": "silu", "gated": 1, "split_k": 1}
        return product_model([random_weight(20, 20)] * 2, inputs, shapes, **form)
    inputs, outputs, attributes = {
        "Norm": (
            {"x": x, "gain": x[0, 0], "bias": x[0, 1], "residual": x},
            2,
            {"centred": 1, "epsilon": 0.1},
        ),
        "Activation": ({"x": x, "up": x}, 1, {"function": "gelu", "halves": 0, "alpha": 1.0}),
        "Rotary": ({"x": x, "cos": x[0, :, :8], "sin": x[1, :, :8]}, 1, {"width": 16, "interleaved": 1}),
    }[kind]
    return layer_model(kind, inputs, ["float32"] * outputs, shapes, **attributes)


def mutate_layer(model, feed, rng):
    """Change the node as `mutate` does, or the shape, the type or the values of one input."""
    if rng.random() < 0.4:
        mutate(model, rng, ["attribute"] * 3 + ["input", "output"])
        return
    declared = rng.choice(model.graph.input)
    x = feed[declared.name]
    shape, kind = list(x.shape), rng.choice(["size"] * 4 + ["rank", "type", "values", "values"])
    if kind == "size" and shape:
        axis = rng.randrange(len(shape))
        shape[axis] = rng.choice([0, 1, abs(shape[axis] - 1), shape[axis] + 1, 2 * shape[axis]])
    elif kind == "rank":
        shape = rng.choice([[], shape[1:], [1, *shape], shape[::-1]])
    elif kind == "type":
        x = np.zeros_like(x, rng.choice(["float16", "float32", "int64", "uint8"]))
    else:
        x = np.frombuffer(rng.randbytes(x.nbytes), x.dtype)
    feed[declared.name] = np.resize(x, shape)
    known = shape if declared.type.tensor_type.HasField("shape") else None
    declared.CopyFrom(
        helper.make_tensor_value_info(declared.name, helper.np_dtype_to_tensor_dtype(x.dtype), known)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    ["Norm", "Activation", "Rotary", "TiledAttention", "TiledLayerMatMul", "TiledConv", "TiledStackMatMul"],
)
def test_seeded_mutations_of_a_layer_operator_give_an_answer_or_an_error(kind):
    rng, outcomes = random.Random(6), []
    for seed in range(400):
        if kind == "TiledAttention":
            inputs, attributes = random_attention(seed)
            model, feed = attention_model(inputs, seed % 2, **attributes)
        else:
            model, feed = small_model(kind, seed % 2)
        for _ in range(rng.randint(1, 2)):
            mutate_layer(model, feed, rng)
        outcomes.append(answers(model, feed))
    assert outcomes.count(True) > 40
    assert outcomes.count(False) > 200
