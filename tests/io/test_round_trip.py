"""What goes in comes out."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

import fuser
from fuser import io
from fuser.probing.model_builder import model_of
from fuser.storage.tensors import stored_bytes
from tests.io.models import (
    assert_computes,
    info,
    initializer,
    node,
    tensor,
    unpack_chain,
    write,
)


def round_trip(given, folder, **options):
    source = io.load(given)
    io.save(source.model, folder / "out.onnx", source=source, **options)
    saved = onnx.load(folder / "out.onnx")
    if not options:
        assert (folder / "out.onnx").read_bytes() == source.as_given(source.model).SerializeToString()
    return saved


def annotated():
    model = unpack_chain()
    graph = model.graph
    model.producer_name, model.producer_version, model.domain, model.model_version = "p", "1", "d", 7
    graph.value_info.append(info("hidden", ["m", 64]))
    graph.input[0].type.denotation = "TENSOR"
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    holders = model, graph, graph.node[-1], graph.input[0], graph.output[0], graph.value_info[0]
    for index, holder in enumerate((*holders, initializer(model, "head"), initializer(model, "mask"))):
        holder.doc_string = f"about {index}"
        holder.metadata_props.add(key="key", value=f"value {index}")
    annotation = graph.quantization_annotation.add(tensor_name="hidden")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scales")
    return model


def nested():
    big = tensor("inner", np.arange(1000), np.float32)
    branch = helper.make_graph([node("Add", "x inner", "sum")], "branch", [], [info("sum", [1000])], [big])
    scale = node("Constant", "", "factor")
    scale.attribute.add(name="value", ref_attr_name="factor", type=onnx.AttributeProto.TENSOR)
    body = [scale, node("Constant", "", "shift", value=big), node("Sum", "a factor shift", "b")]
    function = helper.make_function(
        "local", "Shift", ["a"], ["b"], body, [helper.make_opsetid("", 21)], doc_string="shifts"
    )
    function.attribute_proto.append(helper.make_attribute("factor", big))
    nodes = [
        node("If", "yes", "chosen", then_branch=branch, else_branch=branch),
        node("Shift", "chosen", "y", domain="local"),
    ]
    texts = helper.make_tensor("texts", TensorProto.STRING, [2], [b"a", b"\xff" * 2000])
    initializers = [tensor("yes", True), texts, tensor("empty", np.zeros((0, 3), np.float32))]
    return model_of(nodes, [info("x", [1000])], [info("y", [1000])], initializers, functions=[function])


def with_sparse_tensors():
    def sparse(name, indices):
        return helper.make_sparse_tensor(tensor(name, [2, 3], np.float32), tensor("at", indices), [1, 24])

    model = unpack_chain()
    model.graph.sparse_initializer.append(sparse("offset", [1, 20]))
    model.graph.node.append(node("Constant", "", "more", sparse_value=sparse("v", [[0, 2], [0, 5]])))
    model.graph.node.append(node("Sum", "y offset more", "z"))
    model.graph.output[0].name = "z"
    return model


def with_a_map_output():
    model = unpack_chain()
    model.graph.node.append(node("ZipMap", "y", "odds", domain="ai.onnx.ml", classlabels_int64s=range(24)))
    entry = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(1, []))
    model.graph.output.append(helper.make_value_info("odds", helper.make_sequence_type_proto(entry)))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


@pytest.mark.parametrize("make", [annotated, nested, with_sparse_tensors, with_a_map_output])
def test_nothing_is_lost(make, tmp_path):
    model = make()
    assert round_trip(model, tmp_path) == model
    assert round_trip(write(model, tmp_path / "in.onnx"), tmp_path) == model
    round_trip(model, tmp_path, external_data=True)
    source = io.load(tmp_path / "out.onnx")
    assert source.external
    assert source.as_given(source.model) == model


def test_fusing_keeps_annotations():
    model = annotated()
    fused = fuser.fuse(model).model
    for field in ("producer_name", "domain", "model_version", "doc_string", "metadata_props"):
        assert getattr(fused, field) == getattr(model, field)
    for field in ("name", "input", "output", "doc_string", "metadata_props", "quantization_annotation"):
        assert getattr(fused.graph, field) == getattr(model.graph, field)
    assert initializer(fused, "head") == initializer(model, "head")
    assert fused.graph.node[-1] == model.graph.node[-1]


def test_fusing_keeps_sparse_tensors_and_maps():
    model = with_sparse_tensors()
    fused = fuser.fuse(model).model
    assert fused.graph.sparse_initializer == model.graph.sparse_initializer
    assert fused.graph.node[-2] == model.graph.node[-2]
    assert fuser.fuse(with_a_map_output()).model.graph.output == with_a_map_output().graph.output


def test_sparse_tensors_read_as_dense():
    graph = io.load(with_sparse_tensors()).model.graph
    expected = np.zeros((2, 1, 24), np.float32)
    expected[0, 0, [1, 20]] = expected[1, 0, [2, 5]] = 2, 3
    found = [graph.initializers["offset"].const_value, graph[-2].attributes["value"].as_tensor()]
    np.testing.assert_array_equal([item.numpy() for item in found], expected)


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize(
    "dtype", [dtype for dtype in ir.DataType if dtype.name not in ("UNDEFINED", "STRING")], ids=str
)
def test_every_element_type(dtype, raw, tmp_path):
    least = 0 if dtype.name.startswith("UINT") else -2
    values = np.random.default_rng(0).integers(least, 2, (3, 1501)).astype(np.float32).astype(dtype.numpy())
    stored = numpy_helper.from_array(values, "t")
    if not raw:
        values = np.ones_like(values) if dtype.is_floating_point() and dtype.bitwidth <= 8 else values
        stored = helper.make_tensor("t", dtype, values.shape, values.reshape(-1))
    path = write(model_of([], [], [info("t", values.shape, dtype)], [stored]), tmp_path / "m.onnx")
    source = io.load(path)
    loaded = source.model.graph.initializers["t"].const_value.numpy()
    assert (loaded.dtype, loaded.shape) == (values.dtype, values.shape)
    assert numpy_helper.from_array(loaded) == numpy_helper.from_array(values)
    assert stored_bytes(source.model) == -(-values.size * dtype.bitwidth // 8)
    saved = round_trip(path, tmp_path, external_data=True).graph.initializer[0]
    assert saved.raw_data == numpy_helper.from_array(values).raw_data


def test_right_value_info_stays_and_wrong_goes():
    model = unpack_chain()
    right = [info("floats", [64, 4, 32]), info("hidden", ["rows", 64])]
    model.graph.value_info.extend([info("codes", [64, 4, 32], TensorProto.INT8), info("rows", [64]), *right])
    source = io.load(model)
    assert list(source.as_given(source.model).graph.value_info) == right
    assert source.notes == ("Dropped the wrong value_info of 2 values, the first being 'codes'.",)


def test_only_the_wrong_value_info_is_counted_as_wrong():
    model = unpack_chain()
    model.graph.node.extend(
        helper.make_node("Mystery", [name], [f"{name}_"], domain="other") for name in ("rows", "rows_")
    )
    model.opset_import.add(domain="other", version=1)
    model.graph.value_info.extend(info(name, [64]) for name in ("rows", "rows_", "rows__"))
    source = io.load(model)
    assert not source.as_given(source.model).graph.value_info
    assert source.notes == (
        "Dropped the wrong value_info of 1 value, the first being 'rows'.",
        "Entries of value_info that follow from a wrong one, dropped unchecked: 2.",
    )


def test_value_info_that_pins_a_dynamic_size_goes():
    model = unpack_chain()
    model.graph.value_info.append(info("hidden", [1, 64]))
    source = io.load(model)
    assert not source.as_given(source.model).graph.value_info


def test_wrong_output_type_is_corrected():
    model = unpack_chain()
    model.graph.output[0].CopyFrom(info("y", ["m", 24], TensorProto.FLOAT16))
    result = fuser.fuse(model)
    assert result.model.graph.output == unpack_chain().graph.output
    assert any("outputs: 'y'" in note for note in result.report.notes)
    assert_computes(result.model, unpack_chain())


@pytest.mark.slow
def test_deep_unsorted_graph(tmp_path):
    depth = 3000
    model = unpack_chain()
    model.graph.input[0].name = "v0"
    model.graph.node.extend(node("Neg", f"v{i}", f"v{i + 1}" if i + 1 < depth else "x") for i in range(depth))
    model.graph.node.reverse()
    assert fuser.fuse(model, tmp_path / "out.onnx").report.count("fused") == 1
    assert_computes(tmp_path / "out.onnx", unpack_chain())


def test_an_output_does_not_redeclare_the_input_that_it_is():
    model = unpack_chain()
    model.graph.output.append(info("x", [1, 128]))
    source = io.load(model)
    graph = source.as_given(source.model).graph
    assert graph.input[0] == graph.output[1] == model.graph.input[0]
    assert "output 'x'" in source.notes[0]
