"""`fuser.session` and `fuser.bench`, on each kind of model."""

import gc
import tempfile

import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import fuser
from fuser.io import source
from tests.io.models import TOLERANCE, X, first_output, unpack_chain
from tests.running import assert_close

CPU = "CPUExecutionProvider"


def assert_runs(model, **options):
    assert_close(
        fuser.session(model, **options).run(None, {"x": X})[0], first_output(unpack_chain()), TOLERANCE
    )


@pytest.mark.parametrize("kind", [lambda x: x, ir.from_proto, onnx.ModelProto.SerializeToString])
def test_a_model_in_memory(kind):
    assert_runs(kind(fuser.fuse(unpack_chain(), target="fuser").model))


@pytest.mark.parametrize("kind", [lambda x: x, ir.from_proto])
def test_a_result_with_external_data_from_another_folder(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    result = fuser.fuse(kind(unpack_chain()), "m.onnx", target="fuser", save_as_external_data=True)
    assert (tmp_path / "m.onnx.data").exists()
    monkeypatch.chdir(tmp_path.parent)
    assert_runs(result.model)
    assert_runs(result)
    with pytest.raises(fuser.FuserError, match="has no folder"):
        fuser.session(onnx.load(tmp_path / "m.onnx", load_external_data=False))


@pytest.mark.slow
def test_every_function_finds_the_data_of_a_results_model(tmp_path):
    model = fuser.fuse(unpack_chain(), tmp_path / "m.onnx", save_as_external_data=True).model
    assert fuser.verify(unpack_chain(), model).passed
    assert_runs(fuser.fuse(model, target="fuser").model)
    assert_runs(fuser.unfuse(model, tmp_path / "plain.onnx", style="unpack").model)
    assert fuser.bench(model, rounds=1, threads=1).loads


def test_a_results_model_never_reads_the_weights_of_a_later_run(tmp_path):
    models = [
        fuser.fuse(unpack_chain(seed), tmp_path / "m.onnx", save_as_external_data=True).model
        for seed in range(3)
    ]
    assert (tmp_path / "m.onnx.data").exists()
    with pytest.raises(fuser.FuserError, match="has no folder"):
        fuser.session(models[0])


def test_results_are_remembered_only_while_their_external_data_stands(tmp_path):
    models = [
        fuser.fuse(unpack_chain(seed), tmp_path / "m.onnx", save_as_external_data=True).model
        for seed in range(3)
    ]
    models.append(fuser.fuse(unpack_chain(), tmp_path / "whole.onnx").model)
    assert [id(model) in source._HANDED_OUT for model in models] == [False, False, True, False]


def test_a_folder_is_no_model(tmp_path):
    with pytest.raises(fuser.FuserError, match="this is a folder"):
        fuser.session(tmp_path)


@pytest.mark.parametrize("depth", ["0,64", 1.5, [], [-1], None])
def test_bench_refuses_a_bad_depth(depth):
    with pytest.raises(fuser.FuserError, match="depth must list"):
        fuser.bench(unpack_chain(), depth=depth)


@pytest.mark.slow
def test_the_copy_of_a_model_goes_with_its_session(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    session = fuser.session(unpack_chain())
    assert list(tmp_path.iterdir())
    del session
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_providers():
    session = fuser.session(unpack_chain(), providers=[(CPU, {"arena_extend_strategy": "kSameAsRequested"})])
    assert session.get_providers() == [CPU]
    with pytest.raises(fuser.FuserError, match="has no NoSuchExecutionProvider"):
        fuser.session(unpack_chain(), providers=["NoSuchExecutionProvider"])


def test_options_serve_several_sessions():
    options, model = onnxruntime.SessionOptions(), fuser.fuse(unpack_chain(), target="fuser").model
    assert_runs(model, sess_options=options)
    assert_runs(model, sess_options=options)


@pytest.mark.slow
def test_bench_takes_files_and_models_in_memory(tmp_path):
    fuser.fuse(unpack_chain(), tmp_path / "m.onnx")
    result = fuser.bench(unpack_chain(), tmp_path / "m.onnx", rounds=1, threads=1)
    assert str(result).endswith("Medians of 1 interleaved round, --threads 1")
    (measurement,) = result.measurements
    assert [timing.model for timing in measurement.timings] == ["model 1", str(tmp_path / "m.onnx")]
    assert measurement.timings[0].speedup == 1
