"""Wherever a random program runs, with sizes of 0, 1 and unequal namesakes, the fused one gives the same."""

import random

import numpy as np
import onnx
import pytest

import fuser
from fuser import io
from fuser.registry import infer_shapes
from matchers.shapes import sizes
from tests.shapes.programs import Program, feed_of, results_of, session_of


def assert_true(shapes, graph, feed, results):
    """Each inferred size is the real one, once the inputs' sizes are put in."""
    given = {
        symbol: size
        for value in graph.inputs
        for symbol, size in zip(shapes.fact(value).dims, feed[value.name].shape, strict=True)
    }
    for value, result in zip(graph.outputs, results, strict=True):
        if (dims := shapes.fact(value).dims) is not None:
            for dim, size in zip(dims, result.shape, strict=True):
                # A size that only a run can tell is the same wherever it occurs.
                assert given.setdefault(dim, size) == size, (value.name, dim)
                found = sizes.substituted(dim, given)
                assert found == size or not isinstance(found, int), (value.name, dim)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(80), 241])
def test_a_random_program_keeps_its_results(seed):
    chance = random.Random(seed)
    model = Program(chance, steps=5).finished()
    loaded = io.load(model).model
    shapes, fused = infer_shapes(loaded), fuser.fuse(model).model
    before, after, runs = session_of(model), session_of(fused), 0
    assert after is not None, onnx.printer.to_text(fused)
    for feed in [feed_of(), *(feed_of(chance) for _ in range(60))]:
        if (expected := results_of(before, feed)) is not None:
            runs += 1
            assert_true(shapes, loaded.graph, feed, expected)
            for want, got in zip(expected, after.run(None, feed), strict=True):
                np.testing.assert_array_equal(got, want, strict=True)
    assert runs
