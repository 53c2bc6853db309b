"""Attention on a cache of latents, which the original expands through a matrix at every step."""

import numpy as np
import onnx
import pytest

import fuser
from fuser.run.inputs.feeds import Feeder
from fuser.run.inputs.sizing import StepSizes
from fuser.run.measured import MeasuredModel
from tests.graphs import Graph
from tests.layers.comparing import feeds_of, fused, fused_alike, targets
from tests.running import assert_close, run_each
from tests.weights.checking import nodes

HEADS, LATENT, START, SHARED, VALUE = 3, 32, 6, 4, 10


def ints(*numbers):
    return np.array(numbers, np.int64)


def latent_model(cache="heads", keys="concat", dtype=np.float32, also=None):
    """`cache` is the layout of the two caches, and `keys` says how the parts of a key are joined."""
    g = Graph()
    x, mask = g.declare(dtype, ["batch", "tokens", 32], "x"), g.declare(bool, ["batch", "total"], "mask")

    def linear(rows, k, n):
        return g.MatMul(rows, g.normal(k, n, dtype=dtype) / dtype(k**0.5))

    def by_heads(rows, size):
        return g.Transpose(g.Reshape(rows, ints(0, -1, HEADS, size)), perm=[0, 2, 1, 3])

    def cached(name, size):
        one = {"heads": 1, "tokens": 2}.get(cache)
        new, dims = linear(x, 32, size), ["batch", "past", size]
        if one:
            new, dims = g.Unsqueeze(new, ints(one)), [*dims[:one], 1, *dims[one:]]
        present = g.Concat(g.declare(dtype, dims, f"past_{name}"), new, axis=dims.index("past"))
        g.output(present, dtype, ["total" if size == "past" else size for size in dims])
        return present

    if cache == "joint":
        latents, shared = g.Split(cached("both", LATENT + SHARED), ints(LATENT, SHARED), axis=2, outputs=2)
    else:
        latents, shared = cached("latents", LATENT), cached("keys", SHARED)
    made = linear(latents, LATENT, HEADS * (START + VALUE))
    start, values = g.Split(by_heads(made, START + VALUE), ints(START, VALUE), axis=3, outputs=2)
    if also == "apart":
        start, values = (by_heads(linear(latents, LATENT, HEADS * n), n) for n in (START, VALUE))
    end = g.Expand(g.Reshape(shared, ints(0, 1, -1, SHARED)), ints(1, HEADS, 1, 1))
    if keys == "scatter":
        whole = g.Concat(g.Shape(start, end=3), ints(START + SHARED), axis=0)
        key = g.Transpose(g.ConstantOfShape(whole), perm=[3, 1, 2, 0])
        for part, places in ((start, np.arange(START)), (end, START + np.arange(SHARED))):
            key = g.ScatterND(key, places[:, None], g.Transpose(part, perm=[3, 1, 2, 0]))
        key = g.Transpose(key, perm=[3, 1, 2, 0])
    else:
        key = g.Concat(*((end, start) if keys == "swapped" else (start, end)), axis=3)
    query = by_heads(linear(x, 32, HEADS * (START + SHARED)), START + SHARED)
    scores = g.Mul(g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2])), dtype(0.3))
    bias = g.Where(g.Unsqueeze(mask, ints(1, 2)), dtype(0), dtype(-1e4 if dtype is np.float16 else -1e30))
    mixed = g.MatMul(g.Softmax(g.Add(scores, bias), axis=-1), values)
    y = g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), ints(0, 0, HEADS * VALUE))
    return g.case(y, *[made] * (also == "made")).model


def long_feeds(model):
    """With a past after which a stock runtime attends to the latents, whatever the matrix is."""
    *feeds, random = *feeds_of(model), np.random.default_rng(0)
    step = feeds[3] | {"mask": random.random((2, 10 * 9 + 1)) < 0.9}
    for value in (value for value in model.graph.input if value.name.startswith("past")):
        step[value.name] = np.repeat(step[value.name], 10, step[value.name].shape.index(9))
    return [*feeds, step]


def readers_of_caches(model):
    pasts = {value.name for value in model.graph.input if value.name.startswith("past")}
    return {node.op_type for node in nodes(model) if pasts & set(node.input)} - {"Shape"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cache", "keys", "reader"),
    [
        ("heads", "scatter", "TiledAttention"),
        ("tokens", "concat", "TiledAttention"),
        ("flat", "concat", "Concat"),
        ("joint", "concat", "Concat"),
    ],
)
def test_the_past_is_not_expanded(cache, keys, reader):
    model = latent_model(cache, keys)
    (layer,) = fused(fused_alike(model, thorough=True, feeds=long_feeds(model)), "attention")
    assert ("latent cache" in layer.description, layer.reason) == (True, None)
    ours, stock = (fuser.fuse(model, target=target).model for target in targets())
    assert readers_of_caches(ours) == {reader}
    assert "If" in {node.op_type for node in stock.graph.node}
    assert readers_of_caches(fuser.fuse(stock, target="fuser").model) == {reader}


@pytest.mark.slow
def test_float16():
    (layer,) = fused(fused_alike(latent_model(dtype=np.float16)), "attention")
    assert "latent cache" in layer.description


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "bits"), [("fuser", "int4"), ("onnxruntime", "int4"), ("onnxruntime", "int8")]
)
def test_a_low_bit_matrix_stays_low_bit_and_keeps_its_values(first, bits):
    model = latent_model()
    feeds, options = long_feeds(model), {"target": first, "quantize": bits, "accuracy": "exact"}
    wanted = run_each(fuser.fuse(model, **options, skip="attention").model, feeds)
    result = fuser.fuse(model, **options)
    assert "latent cache" in fused(result.report.layers, "attention")[0].description
    again = [fuser.fuse(result.model, target=target).model for target in targets()]
    for written in (result.model, *again, fuser.unfuse(result.model).model):
        for found, expected in zip(run_each(written, feeds), wanted, strict=True):
            assert_close(found, expected)
    for written in (result.model, *again):
        assert all(
            np.prod(x.dims) < LATENT * HEADS * (START + VALUE)
            for x in written.graph.initializer
            if x.data_type == 1
        )


@pytest.mark.slow
@pytest.mark.parametrize("cache_type", [None, "float16"])
def test_the_cache_can_be_shared(cache_type, tmp_path):
    original, path = tmp_path / "original.onnx", tmp_path / "model.onnx"
    onnx.save(latent_model(), original)
    written = fuser.fuse(original, path, target=targets()[0], shared_cache=True, cache_type=cache_type).model
    (attention,) = (node for node in written.graph.node if node.op_type == "TiledAttention")
    assert not {name for node in written.graph.node for name in node.input} & set(attention.output[1:])
    assert fuser.verify(original, path).passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"keys": "swapped"}, "other-function"),
        ({"also": "apart"}, "other-function"),
        ({"also": "made"}, "read-outside"),
    ],
)
def test_what_is_left_is_explained(changes, code):
    (layer,) = fused(fused_alike(latent_model(**changes)), "attention")
    assert layer.reason.code == code
    assert "expands its whole cache" in layer.reason.message


@pytest.mark.slow
def test_the_identity_does_not_fix_the_length_of_a_made_up_past(tmp_path):
    path = tmp_path / "model.onnx"
    fuser.fuse(latent_model(), path, target="onnxruntime", quantize="int4")
    assert Feeder(MeasuredModel(path, "", path)).feed(StepSizes(1, 1, 5)).sizes.past == 5
