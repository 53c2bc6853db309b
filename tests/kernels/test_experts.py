"""Experts, against its definition in numpy, and the stacks that it reads."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import fuser
from fuser.graph.editing import Editor, data_type
from fuser.kernels import layers
from fuser.layers.experts import operator as experts
from fuser.layers.experts.matrices import Coding, Matrices
from fuser.layers.experts.operator import Gating, Input, Mlps
from fuser.operators.layer import Unreadable
from fuser.operators.lowbit.packed import Arrays
from matchers.layers.activation.curves import NAMES, Curve
from tests.kernels.weights import activations, error, needs_native, random_weight, tolerance
from tests.running import run, session

SILU = Gating(Curve("silu"))
CLAMPED = Gating(Curve("silu", 1.702), -2.0, 0.7, -0.5, 0.9, 1.0)
INT8 = Coding(4, 32, "none", "int8")
LEVELS = tuple(float(level) for level in range(-64, 64, 8))


def stack(count, n, k, coding=None, bias=False, seed=0, spoil=lambda values: None):
    """Its products are about as large as their inputs. `spoil` may change the floats, or the scales."""
    added = activations(count, n, seed=seed) if bias else None
    if coding is None:
        values = (activations(count * n, k, seed=seed) / k**0.5).astype(np.float16)
        spoil(values)
        return Matrices.of_floats(lambda: values, count, n, k, added)
    weight = random_weight(count * n, k, *coding[:3], seed=seed)
    scales = weight.scales * np.float32((0.5 if coding.codebook else 3) / k**0.5)
    spoil(scales)
    return Matrices.of_codes(lambda: Arrays(weight.b, scales, weight.zero_points), count, n, k, coding, added)


def block(count, k, inner, n, coding=None, gating=SILU, gated=True, first=False, **options):
    gate, up = (stack(count, inner, k, coding, seed=seed, **options) for seed in (1, 2))
    return Mlps(gate, up if gated else None, stack(count, n, inner, coding, seed=3, **options), gating, first)


def model_of(mlps, dtype="float32", rank=2):
    types = {"x": data_type(dtype), "ids": ir.DataType.INT64, "weights": data_type(dtype)}
    inputs = [ir.val(name, type_, [None] * (rank if name == "x" else 2)) for name, type_ in types.items()]
    end = ir.Node("", "Identity", [], name="layer")
    model = ir.Model(ir.Graph(inputs, [], nodes=[end], opset_imports={"": 18}, name="g"), ir_version=10)
    node = experts.emit(Editor(model).at(end), *inputs, mlps, types["x"])
    model.graph.remove(end)
    node.outputs[0].dtype = types["x"]
    model.graph.outputs.extend(node.outputs)
    return ir.to_proto(model)


def routed(mlps, *rows, chosen=2, dtype="float32", seed=0):
    """With negative ids, and some that repeat."""
    count, shape = mlps.gate.count, (int(np.prod(rows)), chosen)
    return {
        "x": activations(*rows, mlps.gate.k, dtype=dtype, seed=seed),
        "ids": np.random.default_rng(seed).integers(-count, count, shape),
        "weights": activations(*shape, dtype=dtype, seed=9),
    }


def expected(mlps, feed):
    stacks = [each and np.stack(list(each.floats())) for each in mlps[:3]]
    limits = mlps.gating._asdict()
    function, alpha = limits.pop("curve")
    inputs = feed["x"].astype(np.float32), feed["ids"], feed["weights"], *stacks
    biases = (each and each.bias for each in mlps[:3])
    return layers.experts(
        *inputs, *biases, function=function, alpha=alpha, weights_first=mlps.weights_first, **limits
    )


def limit(coding, dtype="float32"):
    """Activations are rounded for three products."""
    return 2 * tolerance(coding.accuracy if coding else "exact", dtype)


@needs_native
@pytest.mark.parametrize(
    ("coding", "dtype"),
    [
        (None, "float32"),
        (None, "float16"),
        (Coding(4, 16, "packed"), "float32"),
        (Coding(8, 64, "float", "int16"), "float16"),
        (Coding(4, 32, "none", "int16", LEVELS), "float32"),
        (Coding(2, 128, "packed", "int8"), "float32"),
        (INT8, "float32"),
    ],
)
def test_each_format_on_few_rows_and_many(coding, dtype, each_isa):
    mlps = block(3, 70, 133, 131, coding, bias=True)
    one, three = (session(model_of(mlps, dtype), threads=threads) for threads in (1, 3))
    for rows in (1, 9, 40, 230):
        feed = routed(mlps, rows, dtype=dtype)
        (y,) = three.run(None, feed)
        assert y.dtype == dtype
        assert error(y, expected(mlps, feed)) < limit(coding, dtype)
        np.testing.assert_array_equal(one.run(None, feed)[0], y)


@needs_native
@pytest.mark.parametrize(
    "options",
    [
        {"gating": CLAMPED, "bias": True},
        {"gating": CLAMPED, "bias": True, "first": True},
        *({"gating": Gating(Curve(name)), "gated": False} for name in NAMES),
        {"coding": Coding(4, 16, "packed"), "bias": True},
    ],
)
def test_the_kernel_and_the_standard_form_agree_with_the_definition(options):
    mlps = block(5, 24, 19, 21, **options)
    model = model_of(mlps, rank=3)
    for loaded in map(session, (model, fuser.unfuse(model).model)):
        feed = routed(mlps, 2, 7, chosen=3)
        assert error(loaded.run(None, feed)[0], expected(mlps, feed)) < limit(None)
        assert loaded.run(None, routed(mlps, 2, 0))[0].shape == (2, 0, 21)


@needs_native
def test_a_row_without_choices_gives_zeros():
    mlps = block(2, 8, 8, 8)
    np.testing.assert_array_equal(run(model_of(mlps), routed(mlps, 3, chosen=0))[0], np.zeros((3, 8)))


@needs_native
def test_more_rows_than_one_pass_takes():
    mlps = block(3, 8, 5, 4)
    feed = routed(mlps, 50)
    (y,) = run(model_of(mlps), {name: np.tile(x, (100, 1)) for name, x in feed.items()}, threads=2)
    assert error(y, np.tile(expected(mlps, feed), (100, 1))) < limit(None)


@needs_native
@pytest.mark.parametrize("coding", [None, INT8])
def test_an_idle_expert_and_another_row_have_no_effect(coding):
    def spoil(values):
        values[:20] = values[40:] = np.nan

    mlps = block(3, 20, 20, 20, coding, spoil=spoil)
    loaded, feed = session(model_of(mlps)), routed(mlps, 3) | {"ids": np.ones((3, 2), np.int64)}
    want = expected(mlps, feed)
    assert error(loaded.run(None, feed)[0], want) < limit(coding)
    feed["x"][0, 3] = np.nan
    (y,) = loaded.run(None, feed)
    assert np.isnan(y[0]).all()
    assert error(y[1:], want[1:]) < limit(coding)


@needs_native
@pytest.mark.slow
def test_concurrent_runs():
    mlps = block(8, 256, 96, 128, INT8)
    loaded, feeds = session(model_of(mlps), threads=2), [routed(mlps, m, seed=m) for m in (1, 3, 70, 20)]
    alone = [loaded.run(None, feed)[0] for feed in feeds]
    with ThreadPoolExecutor(4) as pool:
        for y, want in zip(
            pool.map(lambda feed: loaded.run(None, feed)[0], feeds * 8), alone * 8, strict=True
        ):
            np.testing.assert_array_equal(y, want)


@needs_native
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": activations(3, 15)}, "X must be"),
        ({"ids": np.zeros((2, 2), np.int64)}, "ids must be .* the 3 rows of X"),
        ({"ids": np.full((3, 2), 4)}, "an index must be from -4 to 3"),
        ({"weights": activations(3, 1)}, "weights must be"),
        ({"version": 2}, "version 2 is unknown"),
        ({"experts": 5}, "gate must be a vector of 5 tiles"),
        ({"widths": [16, 16]}, "widths must have 3 entries"),
        ({"widths": [32, 16, 16]}, "gate_K must be 32"),
        ({"widths": [16, 15, 16]}, "gate_bias must be"),
        ({"widths": [16, 16, 17]}, "down must be"),
    ],
)
def test_what_does_not_fit_is_refused(changes, message):
    mlps = block(4, 16, 16, 16, INT8, bias=True)._replace(down=stack(4, 16, 16))
    model, feed = model_of(mlps), routed(mlps, 3)
    for attribute in (each for each in model.graph.node[0].attribute if each.name in changes):
        attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, changes[attribute.name]))
    with pytest.raises(Exception, match=message):
        run(model, {name: changes.get(name, x) for name, x in feed.items()})


def test_experts_of_different_codings_are_joined_and_read_back_exactly():
    codings = [INT8, Coding(2, 64, "packed", "int8"), Coding(8, 16, "none"), Coding(4, 32, "float")]
    for some in (codings[:2], codings[::2], codings):
        parts = [stack(1, 42, 70, coding, bias=coding is INT8) for coding in some]
        both = Matrices.joined(parts)
        halves = both.columns(slice(0, None, 2)), both.columns(slice(1, None, 2))
        (node,) = ir.from_proto(model_of(Mlps(*halves, stack(len(some), 5, 21), CLAMPED))).graph
        back = experts.read(node)
        assert back.gating.curve.name == "silu" and node.inputs[Input.GATE].dtype == ir.DataType.UINT8
        np.testing.assert_array_equal(list(back.up.floats()), [next(part.floats())[1::2] for part in parts])
        np.testing.assert_array_equal(back.gate.bias, [parts[0].bias[0, ::2], *[[0] * 21] * (len(some) - 1)])


@pytest.mark.parametrize("other", [{"k": 32}, {"coding": None}, {"coding": INT8._replace(codebook=LEVELS)}])
def test_experts_that_no_stack_can_hold_are_refused(other):
    usual = {"count": 1, "n": 16, "k": 16, "coding": INT8}
    with pytest.raises(Unreadable):
        Matrices.joined([stack(**usual), stack(**usual | other)])


def stored_block():
    return block(3, 20, 18, 20, Coding(4, 16, "packed"), CLAMPED, bias=True)._replace(down=stack(3, 20, 18))


@needs_native
@pytest.mark.slow
def test_a_stored_model_keeps_its_meaning():
    """It holds version 1, with low-bit and float stacks. Never write it again."""
    stored, mlps = onnx.load(Path(__file__).parents[1] / "models/data/experts_v1.onnx"), stored_block()
    again = (fuser.unfuse(stored), fuser.fuse(stored), fuser.fuse(stored, target="fuser"))
    for model in (stored, *(result.model for result in again)):
        assert error(run(model, feed := routed(mlps, 6))[0], expected(mlps, feed)) < limit(None)
