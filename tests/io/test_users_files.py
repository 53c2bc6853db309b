"""Files as users have them give the result of a clean one."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

import fuser
from tests.io.models import (
    TOLERANCE,
    K,
    N,
    contents,
    first_output,
    info,
    initializer,
    node,
    unpack_chain,
    write,
)
from tests.running import assert_close


@pytest.fixture(scope="module")
def clean():
    return first_output(fuser.fuse(unpack_chain()).model)


def one_data_file(model, folder):
    return write(model, folder / "m.onnx", lambda name: "weights.bin")


def many_data_files(model, folder):
    return write(model, folder / "m.onnx", lambda name: name)


def data_in_a_subfolder(model, folder):
    return write(model, folder / "m.onnx", lambda name: f"./sub/deeper/{name}.bin")


def data_with_windows_separators(model, folder):
    path = write(model, folder / "m.onnx", lambda name: "sub\\w.bin")
    (folder / "sub").mkdir(exist_ok=True)
    (folder / "sub\\w.bin").rename(folder / "sub" / "w.bin")
    return path


def data_with_a_second_hard_link(model, folder):
    path = one_data_file(model, folder)
    (folder / "twin.bin").hardlink_to(folder / "weights.bin")
    return path


def hugging_face_cache(model, folder):
    snapshot = folder / "snapshots" / "0123" / "onnx"
    write(model, snapshot / "model.onnx", lambda name: "model.onnx_data")
    (folder / "blobs").mkdir()
    for name, blob in (("model.onnx", "aa"), ("model.onnx_data", "bb")):
        (snapshot / name).rename(folder / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    return snapshot / "model.onnx"


def hugging_face_cache_through_onnx_ir(model, folder):
    return ir.load(hugging_face_cache(model, folder))


def link_to_a_model_elsewhere(model, folder):
    (folder / "link.onnx").symlink_to(one_data_file(model, folder / "real"))
    return folder / "link.onnx"


def names_in_other_scripts(model, folder):
    def renamed(name):
        return f"слой 1/{name} 权重"

    graph = model.graph
    for item in (*graph.initializer, *graph.input, *graph.output, *graph.node):
        item.name = renamed(item.name)
    for each in graph.node:
        each.input[:], each.output[:] = list(map(renamed, each.input)), list(map(renamed, each.output))
    return write(model, folder / "моя модель" / "模型 1.onnx", lambda name: "данные 1.bin")


def weights_in_constant_nodes(model, folder):
    nodes = [node("Constant", "", item.name, value=item) for item in model.graph.initializer]
    for each in reversed(nodes):
        model.graph.node.insert(0, each)
    del model.graph.initializer[:]
    return write(model, folder / "m.onnx")


def constant_nodes_with_external_data(model, folder):
    path = weights_in_constant_nodes(model, folder)
    onnx.save(model, path, save_as_external_data=True, location="w.bin", convert_attribute=True)
    return path


def weights_in_typed_fields(model, folder):
    for item in model.graph.initializer:
        values = numpy_helper.to_array(item).reshape(-1).tolist()
        item.CopyFrom(helper.make_tensor(item.name, item.data_type, item.dims, values))
    return write(model, folder / "m.onnx")


def nodes_unsorted(model, folder):
    model.graph.node.reverse()
    return write(model, folder / "m.onnx")


def nodes_unsorted_in_onnx_ir(model, folder):
    return ir.load(nodes_unsorted(model, folder))


def nodes_unnamed(model, folder):
    for each in model.graph.node:
        each.ClearField("name")
    return write(model, folder / "m.onnx")


def nodes_sharing_a_name(model, folder):
    for each in model.graph.node:
        each.name = "node"
    return write(model, folder / "m.onnx")


def standard_domain_spelled_out(model, folder):
    for item in (*model.graph.node, *model.opset_import):
        item.domain = "ai.onnx"
    return write(model, folder / "m.onnx")


def wrong_value_info(model, folder):
    model.graph.value_info.extend(
        [
            info("codes", [K, N], TensorProto.INT32),
            info("hidden", ["m", 7]),
            info("head", [3], TensorProto.FLOAT16),
        ]
    )
    return write(model, folder / "m.onnx")


def result_of_torch_export(model, folder):
    return SimpleNamespace(model=ir.from_proto(model))


@pytest.mark.parametrize(
    "store",
    [
        one_data_file,
        many_data_files,
        data_in_a_subfolder,
        data_with_windows_separators,
        data_with_a_second_hard_link,
        hugging_face_cache,
        hugging_face_cache_through_onnx_ir,
        link_to_a_model_elsewhere,
        names_in_other_scripts,
        weights_in_constant_nodes,
        constant_nodes_with_external_data,
        weights_in_typed_fields,
        nodes_unsorted,
        nodes_unsorted_in_onnx_ir,
        nodes_unnamed,
        nodes_sharing_a_name,
        standard_domain_spelled_out,
        wrong_value_info,
        result_of_torch_export,
    ],
)
def test_same_result_as_a_clean_file(store, clean, tmp_path):
    folder, output = tmp_path / "in", tmp_path / "выход 1.onnx"
    folder.mkdir()
    given = store(unpack_chain(), folder)
    before = contents(folder)
    result = fuser.fuse(given, output)
    assert contents(folder) == before
    folder.rename(tmp_path / "moved")
    assert result.report.count("fused") == 1
    onnx.checker.check_model(output, full_check=True)
    np.testing.assert_array_equal(first_output(output), clean)
    saved = onnx.load(output)
    assert saved.ir_version == 10
    assert {entry.domain: entry.version for entry in saved.opset_import} == {"": 21, "com.microsoft": 1}


def test_the_clean_result_is_right(clean):
    assert_close(clean, first_output(unpack_chain()), TOLERANCE)


def test_read_only_folder_and_any_working_directory(clean, tmp_path, monkeypatch):
    path = one_data_file(unpack_chain(), tmp_path / "in")
    path.parent.chmod(0o555)
    stamp = path.parent.stat().st_mtime_ns
    monkeypatch.chdir(path.parent)
    unsaved, saved = fuser.fuse("m.onnx"), fuser.fuse("m.onnx", "../out.onnx")
    monkeypatch.chdir(path.anchor)
    assert path.parent.stat().st_mtime_ns == stamp
    np.testing.assert_array_equal(first_output(unsaved.model), clean)
    np.testing.assert_array_equal(first_output(tmp_path / "out.onnx"), clean)
    assert saved.model == onnx.load(tmp_path / "out.onnx", load_external_data=False)


def test_missing_import_is_added():
    model = fuser.fuse(unpack_chain()).model
    del model.opset_import[1]
    result = fuser.fuse(model)
    onnx.checker.check_model(result.model)
    assert "Added the missing opset import for com.microsoft." in result.report.notes


def test_unknown_operators_are_kept():
    model = unpack_chain()
    table = initializer(model, "head")
    custom = node("Mystery", "raw", "x", domain="com.example", text=b"\xff\x00", table=table, sizes=[1, 2])
    model.graph.node.insert(0, custom)
    model.graph.input[0].name = "raw"
    model.opset_import.add(domain="com.example", version=3)
    result = fuser.fuse(model)
    assert result.report.count("fused") == 1
    assert custom in result.model.graph.node
    assert helper.make_opsetid("com.example", 3) in result.model.opset_import


@pytest.mark.parametrize(("ir_version", "opset", "named"), [(99, 21, "IR version 99"), (10, 99, "opset 99")])
def test_model_newer_than_onnxruntime_fuses_with_a_note(ir_version, opset, named):
    model = unpack_chain()
    model.ir_version, model.opset_import[0].version = ir_version, opset
    result = fuser.fuse(model)
    assert result.report.count("fused") == 1
    assert any(named in note and "installed onnxruntime" in note for note in result.report.notes)
    assert (result.model.ir_version, result.model.opset_import[0].version) == (ir_version, opset)


def test_stale_export(shared_models):
    result = fuser.fuse(shared_models / "stale" / "hqq_mlp_4bit_dynamo_noopt.onnx")
    twin = shared_models / "exports" / "hqq_mlp_4bit_dynamo_noopt_novi.onnx"
    assert any("wrong value_info" in note for note in result.report.notes)
    assert result.report.count("fused") == 3
    assert fuser.verify(twin, result.model).passed


def test_a_proto_passed_in_is_not_changed(tmp_path):
    model = unpack_chain()
    model.graph.node.reverse()
    model.graph.value_info.append(info("hidden", [1]))
    before = model.SerializeToString()
    assert isinstance(
        fuser.fuse(model, tmp_path / "o.onnx", save_as_external_data=True).model, onnx.ModelProto
    )
    assert model.SerializeToString() == before


def test_an_ir_model_passed_in_is_not_changed(clean, tmp_path):
    model = ir.load(one_data_file(unpack_chain(), tmp_path))
    for index, value in enumerate(model.graph.initializers.values()):
        value.const_value.name = f"own name {index}"
    before = str(model)
    result = fuser.fuse(model, tmp_path / "o.onnx")
    tensors = [value.const_value for value in model.graph.initializers.values()]
    assert str(model) == before
    assert [item.name for item in tensors] == [f"own name {index}" for index in range(len(tensors))]
    assert all(item.raw is None for item in tensors if isinstance(item, ir.ExternalTensor))
    head = result.model.graph.initializers["head"].const_value
    assert Path(head.path) == tmp_path / "o.onnx.data"
    np.testing.assert_array_equal(head.numpy(), numpy_helper.to_array(initializer(unpack_chain(), "head")))
    np.testing.assert_array_equal(first_output(ir.to_proto(fuser.fuse(model).model)), clean)
