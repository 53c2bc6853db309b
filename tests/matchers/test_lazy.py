"""The matcher and the proof share one evaluator, so it is held against onnxruntime on its own."""

import math

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matchers.graph.dag import Dag
from matchers.graph.refusals import Refusal
from matchers.lazy.cone import Cone
from matchers.lazy.evaluate import Evaluator
from matchers.lazy.expr import Window
from tests.graphs import Graph
from tests.running import run


def lowered(model):
    model = ir.serde.deserialize_model(model)
    return Cone(Dag(model, {}), model.graph.outputs[0]).lower()


def assert_as_onnxruntime(g, value):
    model = g.case(value).model
    (expected,) = run(model, {})
    expr = lowered(model)
    assert expr.shape == expected.shape
    whole = Evaluator().whole(expr)
    assert whole.dtype == expected.dtype
    np.testing.assert_array_equal(whole, expected)
    evaluator = Evaluator()
    for axis, length in enumerate(expected.shape):
        for start, stop in np.sort(g.rng.integers(0, length + 1, (4, 2))).tolist():
            if start < stop:
                window = Window(axis, start, stop)
                np.testing.assert_array_equal(evaluator.window(expr, window), window.of(expected))


def ints(*values):
    return np.array(values, np.int64)


def move(g, value, shape, kind):
    rng, rank = g.rng, len(shape)
    axis = int(rng.integers(rank))
    length = shape[axis]
    if kind == "reshape":
        rest, dims = math.prod(shape), []
        for _ in range(rng.integers(0, 4)):
            dims.append(int(rng.choice([d for d in range(1, rest + 1) if rest % d == 0])))
            rest //= dims[-1]
        return g.Reshape(value, ints(*dims, -1))
    if kind == "transpose":
        return g.Transpose(value, perm=rng.permutation(rank).tolist())
    if kind == "expand":
        repeats = [2 if place == axis else 1 for place in range(rank + 1)]
        return g.Expand(g.Unsqueeze(value, ints(axis)), ints(*repeats))
    if kind == "tile":
        return g.Tile(value, ints(*(2 if place == axis else 1 for place in range(rank))))
    if kind == "slice":
        start, step = int(rng.integers(-length - 2, length)), int(rng.choice([1, 2, -1, -3]))
        return g.Slice(
            value, ints(start), ints(99_999 if step > 0 else -99_999), ints(axis - rank), ints(step)
        )
    if kind == "gather":
        return g.Gather(
            value, rng.integers(-length, length, (2, 3) if rng.integers(2) else length), axis=axis
        )
    if kind == "concat":
        return g.Concat(value, g.Neg(value), rng.integers(0, 9, shape).astype(np.int32), axis=axis)
    if kind == "split" and length > 1:
        return g.Split(value, ints(1, length - 1), axis=axis, outputs=2)[rng.integers(2)]
    if kind == "pad":
        return g.Pad(value, ints(2, -int(length > 1)), np.int32(7), ints(axis))
    if kind == "scatter":
        rows = rng.permutation(shape[0])[: rng.integers(1, shape[0] + 1)]
        rows = rows if rng.integers(2) else np.arange(shape[0] // 2, shape[0])
        return g.ScatterND(value, rows[:, None], rng.integers(0, 9, (len(rows), *shape[1:])).astype(np.int32))
    if kind == "lookup":
        return g.Gather(ints(5, -3, 8).astype(np.int32), g.Mod(value, np.int32(3)))
    if kind == "cumsum":
        return g.CumSum(value, np.int64(axis))
    if kind == "flatten":
        return g.Flatten(value, axis=axis - rank)
    return g.Add(
        value, rng.integers(0, 99, [d if rng.integers(2) else 1 for d in shape[axis:]]).astype(np.int32)
    )


KINDS = [
    "reshape",
    "transpose",
    "expand",
    "tile",
    "slice",
    "gather",
    "concat",
    "split",
    "pad",
    "scatter",
    "lookup",
    "cumsum",
    "flatten",
    "add",
]


@pytest.mark.slow
@settings(max_examples=250)
@given(st.integers(0, 2**16), st.lists(st.sampled_from(KINDS), min_size=1, max_size=5))
def test_any_window_of_any_layout_chain(seed, kinds):
    g = Graph(seed=seed)
    shape = tuple(g.rng.choice([1, 2, 3, 4, 12], g.rng.integers(1, 4)).tolist())
    value = g.constant(np.arange(math.prod(shape), dtype=np.int32).reshape(shape))
    for kind in kinds:
        value = move(g, value, shape, kind)
        shape = lowered(g.case(value).model).shape
    assert_as_onnxruntime(g, value)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64])
@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Mod", "FMod", "BitwiseXor", "Less"])
def test_integers_wrap_and_truncate(op, dtype):
    g, limits = Graph(), np.iinfo(dtype)
    # onnxruntime takes fmod in float64, so words stay within its whole numbers.
    a = g.rng.integers(max(limits.min, -(2**50)), min(limits.max, 2**50), (9, 8), dtype)
    b = np.array([2, 3, 16, 100, 127, -2, -7, -16]).astype(dtype)
    assert_as_onnxruntime(g, g.Mod(a, b, fmod=1) if op == "FMod" else g.node(op, a, b))


@pytest.mark.parametrize("to", [np.int8, np.uint8, np.float16, np.bool_])
def test_narrowing_casts(to):
    g = Graph()
    assert_as_onnxruntime(g, g.cast(g.rng.integers(-5000, 5000, (6, 7), np.int32), to))


@pytest.mark.parametrize(("axis", "block"), [(0, 0), (1, 0), (0, 4), (-1, 4), (1, 64)])
def test_quantize_then_dequantize(axis, block):
    g = Graph()
    x = g.normal(10, 7) * 9
    shape = [x.shape[axis]]
    if block:
        shape = list(x.shape)
        shape[axis] = -(-shape[axis] // block)
    scale, zero = np.abs(g.normal(*shape)) + 0.1, g.rng.integers(-9, 9, shape, np.int8)
    codes = g.QuantizeLinear(x, scale, zero, axis=axis, block_size=block)
    assert_as_onnxruntime(g, g.DequantizeLinear(codes, scale, zero, axis=axis, block_size=block))


@pytest.mark.parametrize(
    "build",
    [
        lambda g: g.Div(ints(1, 2), ints(1, 0)),
        lambda g: g.cast(np.float32([-3, 300]), np.uint8),
        lambda g: g.BitShift(np.uint8([1, 2]), np.uint8(8), direction="RIGHT"),
        lambda g: g.ScatterND(ints(1, 2), ints(0, 0)[:, None], ints(5, 6)),
        lambda g: g.Gather(ints(1, 2), ints(2)),
    ],
)
def test_what_onnx_leaves_undefined_is_refused(build):
    g = Graph()
    with pytest.raises(Refusal) as raised:
        Evaluator().whole(lowered(g.case(build(g)).model))
    assert raised.value.code == "cannot-evaluate"
