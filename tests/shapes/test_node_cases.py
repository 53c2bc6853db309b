"""ONNX's own cases of single operators, with the Shape of each result, before and after `fuse`."""

import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import fuser
from tests.shapes.programs import results_of, session_of

PARTS = 8
# Every onnxruntime that we support loads these.
IR_VERSION, OPSET = 10, 23


@cache
def cases():
    """The standard ones with tensors alone, less those that are random or repeat another."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    return [
        case
        for case in sorted(found, key=lambda case: case.name)
        if not case.model.graph.node[0].domain
        and not any(word in case.name for word in ("expanded", "training", "bernoulli"))
        and all(isinstance(x, np.ndarray | np.generic) for part in case.data_sets[0] for x in part)
    ]


def variant(case, kind):
    """`constant` stores all inputs, `fixed` all but the first, and `open` also opens the first's sizes."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, model.ir_version = model.graph, IR_VERSION
    for opset in model.opset_import:
        opset.version = min(opset.version, OPSET)
    feed = {value.name: np.asarray(x) for value, x in zip(graph.input, case.data_sets[0][0], strict=True)}
    for value in graph.input[kind != "constant" :]:
        graph.initializer.append(numpy_helper.from_array(feed.pop(value.name), value.name))
    del graph.input[kind != "constant" :]
    for axis, dim in enumerate(graph.input[0].type.tensor_type.shape.dim if kind == "open" and feed else ()):
        dim.dim_param = f"axis{axis}"
    # A graph's output is never folded, so each result passes through one more node.
    for name in [value.name for value in graph.output]:
        for node in graph.node:
            node.output[:] = [f"{name}/own" if output == name else output for output in node.output]
        graph.node.append(helper.make_node("Identity", [f"{name}/own"], [name]))
        graph.node.append(helper.make_node("Shape", [f"{name}/own"], [f"{name}/shape"]))
        graph.node.append(helper.make_node("Neg", [f"{name}/shape"], [f"{name}/sizes"]))
        graph.output.append(helper.make_tensor_value_info(f"{name}/sizes", onnx.TensorProto.INT64, None))
    return model, feed


def assert_alike(model, feed, expected):
    fused = fuser.fuse(model).model
    found = session_of(fused).run(None, feed)
    for want, got, before, after in zip(expected, found, model.graph.output, fused.graph.output, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            tolerance = 1e-2 if want.itemsize == 2 else 1e-4
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, want)
        if after.type != before.type and (declared := after.type.tensor_type.shape.dim):
            pairs = zip(declared, want.shape, strict=True)
            assert all(dim.dim_value == size for dim, size in pairs if dim.HasField("dim_value"))


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_results_and_shapes_stay(part):
    wrong, compared = {}, 0
    for index, case in enumerate(cases()[part::PARTS], part):
        # The cases of an operator are much alike, so they take the kinds of input in turn.
        kind = ("constant", "fixed", "open")[index % 3]
        model, feed = variant(case, kind)
        if (session := session_of(model)) and (expected := results_of(session, feed)):
            compared += 1
            try:
                assert_alike(model, feed, expected)
            except Exception as error:
                wrong[case.name, kind] = repr(error)
    assert not wrong
    assert compared > 50
