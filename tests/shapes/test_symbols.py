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
