"""Sizes as expressions over the sizes of the inputs."""

import json

import numpy as np
import onnx
import pytest

from fuser import io
from fuser.graph.editing import Editor
from fuser.registry import infer_shapes, ordinary_shapes
from matchers.shapes import sizes
from tests.models.exports import FOLDER, MANIFEST
from tests.run.builders import parsed
from tests.running import run_each


def dims_of(model):
    shapes = ordinary_shapes(io.load(model).model)
    return {value.name: fact for value, fact in shapes.facts.items()}


def test_a_cache_grows_by_the_new_tokens():
    found = dims_of(
        parsed("""(float[b,2,p,8] past, float[b,2,s,8] new) => (float[] y) {
            all = Concat<axis=2>(past, new)  y = Neg(all) }""")
    )
    assert found["y"].dims[2] == sizes.add(found["past"].dims[2], found["new"].dims[2])


def test_a_computed_minus_one_is_resolved():
    found = dims_of(
        parsed("""(float[b,s,64] x) => (float[] y) <int64[2] tail = {-1, 16}, int64[2] rows = {-1, 64}> {
            lead = Shape<end=2>(x)  target = Concat<axis=0>(lead, tail)
            y = Reshape(x, target)  flat = Reshape(y, rows) }""")
    )
    batch, tokens, _ = found["x"].dims
    assert found["y"].dims == (batch, tokens, 4, 16)
    assert found["flat"].dims == (sizes.multiply(batch, tokens), 64)


def assert_ranked(path):
    model, found = onnx.load(path), dims_of(path)
    floats = [name for name, fact in found.items() if fact.dtype is None or fact.dtype.is_floating_point()]
    assert not [name for name in floats if name and found[name].dims is None]
    for node in model.graph.node:
        if node.op_type == "Softmax" and len(dims := found[node.output[0]].dims) == 4:
            assert isinstance(dims[1], int), node.name


@pytest.mark.slow
@pytest.mark.parametrize("name", MANIFEST)
def test_every_float_of_an_export_has_a_rank_and_its_heads_are_counted(name):
    assert_ranked(FOLDER / name)


def test_the_full_set_of_exports(shared_models):
    for name in json.loads((shared_models / "layers" / "manifest.json").read_text()).keys() - MANIFEST.keys():
        assert_ranked(shared_models / "layers" / name)


@pytest.mark.slow
def test_sizes_do_not_grow_with_the_layers():
    """Each layer's past may have a batch of its own, which broadcasts."""

    def longest(layers):
        pasts = "".join(f", float[b,p] past{i}" for i in range(layers))
        body = "".join(
            f"k{i} = Concat<axis=1>(past{i}, x{i})  m{i} = ReduceMax(k{i}, one)  x{i + 1} = Add(x{i}, m{i})\n"
            for i in range(layers)
        )
        model = parsed(f"(float[b,s] x0 {pasts}) => (float[] x{layers}) <int64[1] one = {{1}}> {{ {body} }}")
        loaded = io.load(model).model
        shapes = infer_shapes(loaded)
        assert (
            sizes.usual(shapes.fact(loaded.graph.outputs[0]).dims[0])
            == shapes.fact(loaded.graph.inputs[0]).dims[0]
        )
        return max(len(str(size)) for fact in shapes.facts.values() for size in fact.dims)

    assert longest(60) < 1.2 * longest(6)


def test_a_size_stays_above_zero_once_the_node_that_needed_that_is_folded():
    model = io.load(
        parsed("""(float[b,p] past, float[b,8] x) => (float[] y) <int64[2] split = {-1, 4}> {
            lead = Shape<end=1>(x)  to = Concat<axis=0>(lead, split)  heads = Reshape(x, to)
            rows = Flatten(heads)  y = Concat<axis=1>(past, rows) }""")
    ).model
    infer_shapes(model)
    next(node for node in model.graph if node.op_type == "Reshape").replace_input_with(
        1, Editor(model).constant("fixed", np.array([0, 2, 4]))
    )
    shapes = infer_shapes(model)
    assert shapes.fact(model.graph.outputs[0]).dims[0] == shapes.fact(model.graph.inputs[1]).dims[0]


SIZES = "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] four = {4}"
SIZES += ", int64[1] back = {-1}, int64[2] pairs = {-1, 2}"
SIZES += ", int64[1] end = {9999999999}, int64[1] front = {-9999999999}>"
EQUAL_LENGTHS = {
    "rolled": "a = Slice(x, two, end)  b = Slice(x, zero, two)  y = Concat<axis=0>(a, b)  z = Neg(x)",
    "rolled back": "a = Slice(x, back, end)  b = Slice(x, zero, back)  y = Concat<axis=0>(a, b)  z = Neg(x)",
    "strided twice": "a = Slice(x, zero, end, zero, two)  y = Slice(a, zero, end, zero, two)"
    "  z = Slice(x, zero, end, zero, four)",
    "padded to blocks": """n = Shape(x)  r = Mod(n, four)  s = Sub(four, r)  p = Mod(s, four)
        all = Concat<axis=0>(zero, p)  a = Reshape(all, pairs)  b = Slice(a, back, front, zero, back)
        c = Transpose(b)  pads = Reshape(c, back)  y = Pad(x, pads)
        e = Slice(x, zero, end, zero, four)  z = Tile(e, four)""",
}


@pytest.mark.parametrize("name", EQUAL_LENGTHS)
def test_two_ways_to_one_length(name):
    proto = parsed(f"(float[n] x) => (float[] y, float[] z) {SIZES} {{ {EQUAL_LENGTHS[name]} }}")
    model = io.load(proto).model
    (given,), (y,), (z,) = (
        infer_shapes(model).fact(x).dims for x in (*model.graph.inputs, *model.graph.outputs)
    )
    assert y == z
    for length, results in enumerate(run_each(proto, [{"x": np.ones(n, "f4")} for n in range(1, 10)]), 1):
        assert [len(x) for x in results] == [sizes.substituted(y, {given: length})] * 2


def test_the_last_few_are_no_more_than_there_are():
    found = dims_of(
        parsed(f"""(float[p] past, float[s] new) => (float[] y, float[] z) {SIZES} {{
            all = Concat<axis=0>(past, new)  t = Shape(all)  s = Shape(new)  far = Neg(t)  near = Neg(s)
            y = Slice(new, far, end)  z = Slice(all, near, end) }}""")
    )
    assert found["y"].dims == found["z"].dims == found["new"].dims


def test_a_number_written_as_a_name_holds_in_ordinary_use_only():
    text = '(float[b,"2"] x) => (float[] y) <float[2] c = {1, 2}> { y = Add(x, c) }'
    model = io.load(parsed(text)).model
    assert ordinary_shapes(model).fact(model.graph.inputs[0]).dims[1] == 2
    assert not isinstance(infer_shapes(model).fact(model.graph.inputs[0]).dims[1], int)


def test_a_batch_is_found_again_at_a_minus_one():
    found = dims_of(
        parsed("""(float[b,8] x, float[b,w] v) => (float[] y) <int64[2] rows = {-1, 8}, int64[1] one = {1}> {
            m = ReduceMax(x, one)  u = Mul(v, m)  r = Reshape(u, rows)  y = Add(x, r) }""")
    )
    assert found["r"].dims == found["x"].dims == found["v"].dims


def test_a_length_that_is_computed_after_strides_is_followed():
    found = dims_of(
        parsed(f"""(float[n] x) => (float[] y) {SIZES} {{
            a = Slice(x, zero, end, zero, two)  b = Slice(a, zero, end, zero, two)
            n = Shape(x)  less = Sub(n, one)  part = Div(less, four)  count = Add(part, one)
            y = ConstantOfShape(count) }}""")
    )
    assert found["y"].dims == found["b"].dims
