"""Bad input gets one line that names the file and the cause, and nothing is written."""

import json
import os
import pickle
import zipfile

import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

import fuser
from fuser import io
from fuser.cli import main
from fuser.io.proto import wire
from tests.io.models import contents, info, initializer, node, point_to, tensor, unpack_chain, write

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
WHOLE = unpack_chain().SerializeToString()


@pytest.fixture
def refused(tmp_path, capfd):
    def check(path, cause):
        before, output = contents(tmp_path), tmp_path / "out.onnx"
        with pytest.raises(fuser.FuserError, match=cause) as caught:
            fuser.fuse(path, output)
        assert str(caught.value).startswith(f"{path}: ")
        assert str(caught.value).isprintable()
        capfd.readouterr()
        assert main(["fuse", str(path), str(output)]) == 2
        assert capfd.readouterr() == ("", f"onnx-fuser: {caught.value}\n")
        assert contents(tmp_path) == before

    return check


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (WHOLE[:2], "truncated"),
        (WHOLE[: len(WHOLE) // 2], "truncated"),
        (WHOLE[:-1], "truncated"),
        (WHOLE[:-6], "truncated"),
        (WHOLE.replace(b"centred", b"centr\xff\xfe"), "UTF-8"),
        (WHOLE + b"\xf8\x07\x01", "field 127 of a ModelProto"),
        (POINTER, "Git LFS pointer"),
        (len(HEADER).to_bytes(8, "little") + HEADER + bytes(4), "safetensors"),
        (b"GGUF\x03\0\0\0" + bytes(64), "GGUF"),
        (pickle.dumps({"weight": [1.0]}, protocol=2), "PyTorch"),
        (b"<!DOCTYPE html><html></html>", "web page"),
        (b'{"irVersion": "10"}', "text"),
        (bytes(4096), "not an ONNX model"),
        (tensor("t", [1.0]).SerializeToString(), "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_not_a_whole_model(data, cause, refused, tmp_path):
    (tmp_path / "m.onnx").write_bytes(data)
    refused(tmp_path / "m.onnx", cause)


@pytest.mark.slow
def test_every_truncation_is_refused(tmp_path):
    for size in (*range(600), *range(600, len(WHOLE), 97), *range(len(WHOLE) - 60, len(WHOLE))):
        (tmp_path / "m.onnx").write_bytes(WHOLE[:size])
        with pytest.raises(fuser.FuserError, match=r"truncated|empty"):
            io.load(tmp_path / "m.onnx")


def test_not_a_file(refused, tmp_path):
    refused(tmp_path / "absent.onnx", "no such file")
    with pytest.raises(fuser.FuserError, match=r"folder.*'m\.onnx'"):
        io.load(write(unpack_chain(), tmp_path / "folder" / "m.onnx").parent)


def test_a_link_to_nothing_or_a_pipe(refused, tmp_path):
    (tmp_path / "link.onnx").symlink_to("absent")
    refused(tmp_path / "link.onnx", "symbolic link")
    (tmp_path / "loop.onnx").symlink_to("loop.onnx")
    refused(tmp_path / "loop.onnx", "symbolic link")
    os.mkfifo(tmp_path / "pipe.onnx")
    refused(tmp_path / "pipe.onnx", "not a regular file")


def test_zip_checkpoint(refused, tmp_path):
    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:
        archive.writestr("m/data.pkl", pickle.dumps({}))
    refused(tmp_path / "m.pt", "PyTorch")


def test_ort_file(refused, tmp_path):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    ort.InferenceSession(WHOLE, options, providers=["CPUExecutionProvider"])
    refused(tmp_path / "m.ort", r"an \.ort file")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.unlink(), "'w.bin'.* is missing"),
        (lambda data: os.truncate(data, data.stat().st_size - 1), "too short: tensor 'head'"),
        (lambda data: data.write_bytes(POINTER), "'w.bin'.* Git LFS pointer"),
        (lambda data: (data.unlink(), data.mkdir()), "not a regular file"),
        (lambda data: (data.rename(data.parent.parent / "w.bin"), data.symlink_to("../w.bin")), "outside"),
    ],
)
def test_damaged_external_data(damage, cause, refused, tmp_path):
    path = write(unpack_chain(), tmp_path / "in" / "m.onnx", lambda name: "w.bin")
    damage(path.with_name("w.bin"))
    refused(path, cause)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "../other.bin"}, "outside"),
        ({"location": "sub/../../other.bin"}, "outside"),
        ({"location": "{root}/other.bin"}, "outside"),
        ({"location": ""}, "no valid external data location"),
        ({"location": "own.bin", "offset": -4}, "offset '-4'"),
        ({"location": "own.bin", "length": "many"}, "length 'many'"),
        ({"location": "own.bin", "length": 8}, "has 8 bytes"),
    ],
)
def test_bad_external_entries(entries, cause, refused, tmp_path):
    model = unpack_chain()
    head = initializer(model, "head")
    (tmp_path / "in" / "sub").mkdir(parents=True)
    for data in (tmp_path / "other.bin", tmp_path / "in" / "own.bin"):
        data.write_bytes(head.raw_data)
    point_to(head, **{key: str(value).format(root=tmp_path) for key, value in entries.items()})
    refused(write(model, tmp_path / "in" / "m.onnx"), cause)


def rewire(index, name):
    return lambda model: model.graph.node[index].input.__setitem__(0, name)


def replace_head(**fields):
    return lambda model: initializer(model, "head").CopyFrom(TensorProto(name="head", **fields))


def cycle_through_a_branch(model):
    branch = helper.make_graph([node("Identity", "hidden", "copy")], "branch", [], [info("copy", None)])
    model.graph.initializer.append(tensor("yes", True))
    model.graph.node.insert(0, node("If", "yes", "chosen", then_branch=branch, else_branch=branch))
    model.graph.node[-2].input[0] = "chosen"


def recursive_function(model):
    call = node("Again", "a", "b", domain="local")
    model.functions.append(helper.make_function("local", "Again", ["a"], ["b"], [call], model.opset_import))


def sparse_attribute(model):
    sparse = helper.make_sparse_tensor(tensor("v", [1.0]), tensor("i", [0]), [2])
    model.graph.node.append(node("Mystery", "x", "z", domain="com.example", table=sparse))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda m: initializer(m, "packed").dims.append(2), "'packed' has 4,096 bytes.* need 8,192"),
        (lambda m: initializer(m, "blocks").dims.append(0), "'blocks' has 24 bytes"),
        (replace_head(data_type=1, dims=[3], float_data=[1, 2]), "'head' has 2 values"),
        (replace_head(data_type=1, dims=[1 << 20, 1 << 20]), "'head' has 0 values"),
        (replace_head(data_type=1, dims=[2], int64_data=[1, 2]), "needs float_data"),
        (replace_head(data_type=1, dims=[-1, -1], float_data=[1]), "impossible shape"),
        (replace_head(data_type=77, dims=[1], raw_data=b"a"), "unknown element type 77"),
        (replace_head(data_type=1, float_data=[1], segment={"begin": 0, "end": 1}), "segments"),
        (rewire(4, "scaled"), "cycle through Cast node 'make_floats'"),
        (rewire(4, "floats"), "cycle through Cast node 'make_floats'"),
        (cycle_through_a_branch, "cycle through If"),
        (recursive_function, "'Again' calls itself"),
        (rewire(4, "no\x1b[31m\nthing"), r"dangling input: Cast node 'make_floats' reads 'no\\x1b"),
        (rewire(4, ""), "lacks its input"),
        (lambda m: m.graph.output.append(info("ghost", [1])), "dangling output.*'ghost'"),
        (lambda m: m.graph.node.append(node("Relu", "x", "hidden")), "'hidden' is defined twice"),
        (lambda m: m.graph.initializer.append(tensor("mask", 1)), "two initializers are named 'mask'"),
        (lambda m: m.graph.input.append(info("head", [5])), "'head' and its initializer differ"),
        (lambda m: m.graph.node[4].ClearField("attribute"), "lacks its attribute 'to'"),
        (lambda m: m.graph.node[4].attribute[0].CopyFrom(helper.make_attribute("to", "f")), "of type INT"),
        (lambda m: m.graph.node[-1].input.append("x"), "cannot have 3 inputs"),
        (lambda m: m.graph.node.append(node("Constant", "", "c", valve=1)), "exactly one value"),
        (lambda m: m.training_info.add(), "training_info"),
        (sparse_attribute, "sparse attribute 'table'"),
        (lambda m: [m.metadata_props.add(key="k", value=v) for v in "ab"], "'k' has two values"),
    ],
)
def test_invalid_model(damage, cause, refused, tmp_path):
    model = unpack_chain()
    damage(model)
    refused(write(model, tmp_path / "m.onnx"), cause)
    with pytest.raises(fuser.FuserError, match=f"^the model: .*{cause}"):
        fuser.fuse(model)


def test_proto_without_its_external_data(tmp_path):
    path = write(unpack_chain(), tmp_path / "m.onnx", lambda name: "w.bin")
    with pytest.raises(fuser.FuserError, match="pass the model's path"):
        fuser.fuse(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize("given", [None, WHOLE, unpack_chain().graph], ids=lambda value: type(value).__name__)
def test_not_a_model_at_all(given):
    with pytest.raises(fuser.FuserError, match=f"expected a path.*not {type(given).__name__}"):
        fuser.fuse(given)


def test_data_that_changes_after_loading_is_noticed(tmp_path):
    source = io.load(write(unpack_chain(), tmp_path / "m.onnx", lambda name: "w.bin"))
    write(unpack_chain(seed=1), tmp_path / "new.onnx", lambda name: "new.bin")
    (tmp_path / "new.bin").replace(tmp_path / "w.bin")
    with pytest.raises(fuser.FuserError, match=r"w\.bin: the file changed"):
        io.save(source.model, tmp_path / "out.onnx", source=source)
    with pytest.raises(fuser.FuserError, match=r"w\.bin: the file changed"):
        source.as_given(source.model)
    assert sorted(contents(tmp_path)) == ["m.onnx", "new.onnx", "w.bin"]


@pytest.mark.parametrize("levels", [34, 40, 200])
def test_deep_nesting_is_past_a_limit_and_no_damage(levels, refused, tmp_path):
    graph = b""
    for _ in range(levels):
        # Protobuf would not build it. These are an attribute's graph, a node's attribute and a graph's node.
        for field in (6, 5, 1):
            graph = wire.header(field, len(graph)) + graph
    (tmp_path / "deep.onnx").write_bytes(b"\x08\x0a" + wire.header(7, len(graph)) + graph)
    refused(tmp_path / "deep.onnx", "nested deeper than protobuf can read, which is about 30 levels")
