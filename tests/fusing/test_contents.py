"""What a fused folder holds, and what is said about it."""

import json

import onnx
import pytest

import fuser
from fuser.cli import main
from fuser.kernels.library import FILE_NAME
from fuser.report.explanation import render_explanation
from fuser.report.terminal import as_text
from tests.fusing.building import link, put, two_models, visible
from tests.io.models import X, assert_computes, contents, unpack_chain, write
from tests.models.exports import export

WRITTEN = {"a.onnx", "onnx/b.onnx", "onnx/b.onnx.data", "config.json", "tokenizer/vocab.txt"}


def assert_fused(source, out):
    for name in ("a.onnx", "onnx/b.onnx"):
        assert "MatMulNBits" in {node.op_type for node in onnx.load(out / name).graph.node}
    assert_computes(out / "a.onnx", unpack_chain())
    assert_computes(out / "onnx/b.onnx", unpack_chain(1))
    assert (out / "config.json").read_bytes() == (source / "config.json").read_bytes()


@pytest.mark.slow
def test_every_model_is_fused_and_no_stale_weights_are_copied(tmp_path):
    stale = ("old.onnx_data", "onnx/b.onnx.0123456789ab.data", "model.safetensors", "pytorch_model.bin")
    source = put(two_models(tmp_path / "in"), dict.fromkeys([*stale, ".git/HEAD", "voices/one.bin"], "x"))
    before, steps = contents(source), []
    result = fuser.fuse(source, tmp_path / "out", check=True, progress=lambda *step: steps.append(step))
    assert set(visible(tmp_path / "out")) == {*WRITTEN, "voices/one.bin"}
    assert_fused(source, tmp_path / "out")
    assert contents(source) == before
    assert [each.output for each in result.report.models] == [
        str(tmp_path / "out" / name) for name in ("a.onnx", "onnx/b.onnx")
    ]
    assert result.report.copied == ("config.json", "tokenizer/vocab.txt", "voices/one.bin")
    assert result.report.left_out.keys() == {*stale, ".git"}
    assert {name: found.passed for name, found in result.verifications.items()} == {
        "a.onnx": True,
        "onnx/b.onnx": True,
    }
    assert steps == sorted(steps) and steps[-1][0] == steps[-1][1]


@pytest.mark.parametrize("form", ["json", "html"])
def test_assets_are_copied_and_all_that_is_not_is_listed(tmp_path, form):
    assets = ["voices/af.pt", "speakers.safetensors", "scaler.h5", "vad.ort", "model_stats.pt", "lm.gguf"]
    weights = [f"model-{shard:05}-of-00012.safetensors" for shard in range(1, 13)]
    weights += ["model.safetensors.index.json", "pytorch_model.fp16.bin", "tf_model.h5", "rust_model.ot"]
    assets += ["speaker_encoder/model.pt"]
    weights += ["model.pt", "flax_model.msgpack", "onnx/diffusion_pytorch_model.safetensors"]
    expected = dict.fromkeys(weights, "checkpoint") | {"onnx/.env": "hidden", "c.onnx_data": "stale-data"}
    source = put(two_models(tmp_path / "in"), dict.fromkeys([*assets, *expected], "x"))
    report = fuser.fuse(source, tmp_path / "out", report=tmp_path / f"report.{form}").report
    assert set(visible(tmp_path / "out")) == {*WRITTEN, *assets}
    assert report.left_out == expected
    assert f"{len(expected)} paths of the input" in str(report)
    for text in (as_text(render_explanation(report)), (tmp_path / f"report.{form}").read_text("utf-8")):
        assert all(name in text for name in expected)


def test_a_hugging_face_snapshot_becomes_plain_files(tmp_path):
    snapshot = tmp_path / "snapshots" / "0a1b"
    (tmp_path / "blobs").mkdir()
    for index, (name, content) in enumerate(visible(two_models(tmp_path / "plain")).items()):
        (tmp_path / "blobs" / str(index)).write_bytes(content)
        link(snapshot / name, tmp_path / "blobs" / str(index))
    link(snapshot / "onnx" / "up", snapshot)
    assert fuser.fuse(snapshot, tmp_path / "out").report.left_out == {"onnx/up": "link"}
    assert set(visible(tmp_path / "out")) == WRITTEN
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))
    assert_fused(snapshot, tmp_path / "out")


def test_optimums_name_for_the_data_is_kept(tmp_path):
    write(unpack_chain(), tmp_path / "in" / "model.onnx", lambda _: "model.onnx_data")
    fuser.fuse(tmp_path / "in", tmp_path / "out")
    assert set(visible(tmp_path / "out")) == {"model.onnx", "model.onnx_data"}
    assert_computes(tmp_path / "out" / "model.onnx", unpack_chain())


def test_the_layers_after_a_sentence_transformer_keep_their_weights(tmp_path):
    files = {"modules.json": [{"path": ""}, {"path": "2_Dense"}], "2_Dense/model.safetensors": "x"}
    source = put(two_models(tmp_path / "in"), {**files, "model.safetensors": "x"})
    fuser.fuse(source, tmp_path / "out")
    assert set(visible(tmp_path / "out")) == {*WRITTEN, *files}


def test_the_library_goes_beside_each_model_that_may_need_it(tmp_path):
    fuser.fuse(two_models(tmp_path / "in"), tmp_path / "tiled", target="fuser")
    assert set(visible(tmp_path / "tiled")) == {*WRITTEN, FILE_NAME, f"onnx/{FILE_NAME}"}
    assert fuser.fuse(tmp_path / "tiled", tmp_path / "stock").report.left_out[FILE_NAME] == "library"
    assert set(visible(tmp_path / "stock")) == WRITTEN


@pytest.mark.slow
def test_the_commands_give_one_summary_and_one_report(tmp_path, capsys):
    source, out = two_models(tmp_path / "in"), tmp_path / "out"
    assert main(["explain", str(source), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["models"]) == 2
    assert main(["fuse", str(source)]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    assert main(["fuse", str(source), str(out), "--check", "--report", str(out / "report.json")]) == 0
    assert capsys.readouterr().out.count("Wrote") == 1
    assert json.loads((out / "report.json").read_text())["counts"]["fused"] == fuser.explain(source).count(
        "fused"
    )


@pytest.mark.slow
def test_given_inputs_go_to_the_models_that_take_them(tmp_path):
    source = put(tmp_path / "in", {"a.onnx": unpack_chain(), "bert.onnx": export("optimum_bert")})
    result = fuser.fuse(source, check=True, inputs={"x": X}, input_shapes={"input_ids": (1, 3)})
    assert [found.passed for found in result.verifications.values()] == [True, True]
    with pytest.raises(fuser.FuserError, match="no model of the folder has an input 'typo'"):
        fuser.fuse(source, check=True, input_shapes={"typo": (1, 3)})


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config.json": {}}, "hold no .onnx file"),
        ({"a.onnx": unpack_chain(), "sub/z.onnx": "text"}, "z.onnx"),
        ({"a.onnx": unpack_chain(), "genai_config.json": "{"}, "not valid JSON"),
        ({"a.onnx": unpack_chain(), "genai_config.json": {"model": 1}}, "no config of genai"),
    ],
)
def test_a_bad_folder_is_refused_and_nothing_is_written(tmp_path, files, cause):
    with pytest.raises(fuser.FuserError, match=cause):
        fuser.fuse(put(tmp_path / "in", files), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_broken_link_is_refused(tmp_path):
    link(two_models(tmp_path / "in") / "tokenizer.json", tmp_path / "gone")
    with pytest.raises(fuser.FuserError, match=r"tokenizer\.json: this is a broken link"):
        fuser.fuse(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("name", ["onnx__MatMul_123", "model.embed_tokens.weight", "a.data"])
def test_data_files_of_an_earlier_export_are_stale(tmp_path, name):
    source = put(two_models(tmp_path / "in"), {name: "x", "iris.data": "x"})
    assert fuser.fuse(source, tmp_path / "out").report.left_out == {name: "stale-data"}
    assert set(visible(tmp_path / "out")) == {*WRITTEN, "iris.data"}


def test_stale_data_never_takes_the_place_of_the_new(tmp_path):
    write(unpack_chain(), tmp_path / "in" / "M.ONNX", lambda _: "weights.bin")
    fuser.fuse(put(tmp_path / "in", {"M.ONNX.data": "stale"}), tmp_path / "out")
    assert_computes(tmp_path / "out" / "M.ONNX", unpack_chain())
