from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

from fuser import io
from fuser.probing.model_builder import model_of
from fuser.registry import infer_shapes, ordinary_shapes
from matchers.shapes import inference
from tests.io.models import info, node, tensor, unpack_chain
from tests.running import session

EXPORTS = sorted((Path(__file__).parents[2] / "onnx_models" / "exports").glob("*.onnx"))
FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def types_of(model, infer=infer_shapes):
    found = infer(io.load(model).model).types
    return {
        value.name: (dtype, None if shape is None else [getattr(dim, "value", dim) for dim in shape])
        for value, (dtype, shape) in found.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
def test_agrees_with_what_onnxruntime_computes(path):
    model = onnx.load(path)
    types = types_of(model)
    names = [name for each in model.graph.node for name in each.output if name]
    names = [name for name in names if types[name][0].bitwidth >= 8]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    loaded = session(model)
    feeds = {
        given.name: np.ones(
            [d if isinstance(d, int) else 3 for d in given.shape], types[given.name][0].numpy()
        )
        for given in loaded.get_inputs()
    }
    for name, array in zip(names, loaded.run(names, feeds), strict=True):
        dtype, dims = types[name]
        assert (dtype.numpy(), len(dims)) == (array.dtype, array.ndim), name
        assert all(dim == size for dim, size in zip(dims, array.shape, strict=True) if isinstance(dim, int))


def test_value_info_is_not_read_for_a_known_operator():
    model = model_of(
        [node("NonZero", "x", "a"), node("Neg", "a", "y")], [info("x", [2])], [info("y", None, 7)]
    )
    model.graph.value_info.append(info("a", [1, 2], 7))
    assert types_of(model)["y"] == (ir.DataType.INT64, [1, None])


@pytest.mark.parametrize(
    ("declared", "ordinary"),
    [(["n", 8], ["n", 8]), (["other", -1], [None, None]), ([1, 8], [None, 8]), ([2, "n", 4], [2, "n", 4])],
)
def test_an_unknown_operator_has_its_declared_rank_and_in_ordinary_use_its_sizes(declared, ordinary):
    nodes = [node("Mystery", "x", "a", domain="com.example"), node("Cast", "a", "y", to=HALF)]
    model = model_of(nodes, [info("x", ["n", 8])], [info("y", None, HALF)])
    assert types_of(model)["y"] == (HALF, None)
    model.graph.value_info.append(info("a", declared))
    assert types_of(model)["a"] == (FLOAT, [None] * len(declared))
    assert types_of(model, ordinary_shapes)["y"] == (HALF, ordinary)


def test_through_fused_operators():
    contrib, ours = {"domain": "com.microsoft"}, {"domain": "ai.fuser"}
    nodes = [
        node("GatherBlockQuantized", "table ids scales", "rows", bits=4, **contrib),
        node("MatMulNBits", "rows b scales", "wide", K=32, N=48, **contrib),
        node("TiledMatMulNBits", "wide b", "q k", N=[16, 8], **ours),
        node("TiledGather", "b ids", "tiled", K=20, output_type=1, **ours),
        node("Relu", "k", "y"),
    ]
    inputs = [
        info("ids", ["n", 5], 7),
        info("table", [9, 16], 2),
        info("b", None, 2),
        info("scales", None, 10),
    ]
    types = types_of(model_of(nodes, inputs, [info("y", None, HALF)]))
    assert [types[name] for name in ("rows", "wide", "q", "y", "tiled")] == [
        *((HALF, ["n", 5, size]) for size in (32, 48, 16, 8)),
        (FLOAT, ["n", 5, 20]),
    ]


def test_shapes_computed_in_the_graph():
    nodes = [
        node("Shape", "x", "shape"),
        node("Slice", "shape zero one", "batch"),
        node("Gather", "shape one", "width"),
        node("Div", "width four", "quarter"),
        node("Concat", "batch four quarter", "target", axis=0),
        node("Reshape", "x target", "y"),
    ]
    constants = [tensor("zero", [0]), tensor("one", [1]), tensor("four", [4])]
    types = types_of(model_of(nodes, [info("x", ["m", 32])], [info("y", None)], constants))
    assert types["y"] == (FLOAT, ["m", 4, 8])


def test_an_overridable_shape_is_not_a_constant():
    inputs = [info("x", [6]), info("target", [2], TensorProto.INT64)]
    model = model_of(
        [node("Reshape", "x target", "y")], inputs, [info("y", None)], [tensor("target", [2, 3])]
    )
    assert types_of(model)["y"] == (FLOAT, [None, None])


def test_bodies_and_functions():
    def graph(nodes, inputs, outputs):
        return helper.make_graph(nodes, "body", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])

    cast = node("Cast", "a", "b")
    cast.attribute.add(name="to", ref_attr_name="kind", type=onnx.AttributeProto.INT)
    function = helper.make_function(
        "local", "As", ["a"], ["b"], [cast], [helper.make_opsetid("", 21)], ["kind"]
    )
    same = graph([node("Neg", "x", "same")], [], ["same"])
    twice = graph([node("Concat", "x x", "twice", axis=0)], [], ["twice"])
    loop = graph(
        [node("Concat", "state x", "grown", axis=0), node("Neg", "x", "step"), node("Not", "go", "stop")],
        [info("i", [], 7), info("go", [], 9), info("state", [None, 3])],
        ["stop", "grown", "step"],
    )
    scan = graph([node("Neg", "column", "negated")], [info("column", None)], ["negated"])
    nodes = [
        node("If", "yes", "chosen", then_branch=same, else_branch=twice),
        node("Loop", "count yes x", "final steps", body=loop),
        node("Scan", "x", "columns", body=scan, num_scan_inputs=1, scan_input_axes=[1]),
        node("As", "x", "y", domain="local", kind=HALF),
    ]
    constants = [tensor("count", 2)]
    types = types_of(
        model_of(
            nodes,
            [info("x", [2, 3]), info("yes", [], 9)],
            [info("y", None, HALF)],
            constants,
            functions=[function],
        )
    )
    assert types["twice"] == (FLOAT, [4, 3])
    assert types["chosen"] == types["final"] == (FLOAT, [None, 3])
    assert types["steps"] == (FLOAT, None), "after no turn at all, the runtime makes up a shape"
    assert types["columns"] == (FLOAT, [3, 2])
    assert types["y"] == (HALF, [2, 3])


def test_huge_constants_cost_nothing():
    nodes = [
        node("ConstantOfShape", "size", "long", value=tensor("v", [1])),
        node("Add", "long long", "sum"),
        node("Expand", "x sum", "expanded"),
        node("Reshape", "x sum", "y"),
    ]
    types = types_of(model_of(nodes, [info("x", [1])], [info("y", None)], [tensor("size", [1 << 40])]))
    assert types["sum"] == (ir.DataType.INT64, [1 << 40])
    assert types["y"] == types["expanded"] == (FLOAT, None)


def test_runs_again_only_after_a_change(monkeypatch):
    model = io.load(unpack_chain()).model
    calls = []
    infer_node = inference.infer_node
    monkeypatch.setattr(inference, "infer_node", lambda *args: calls.append(args) or infer_node(*args))
    cast = next(each for each in model.graph if each.op_type == "Cast")
    assert infer_shapes(model).types[cast.outputs[0]][0] == FLOAT
    assert not calls
    cast.attributes["to"] = ir.AttrInt64("to", HALF)
    assert infer_shapes(model).types[cast.outputs[0]][0] == HALF
