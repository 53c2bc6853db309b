"""`fuser.session` and `fuser.bench`, on each kind of model."""

import gc
import tempfile

import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import fuser
from tests.io.models import X, assert_close, run, unpack_chain

CPU = "CPUExecutionProvider"


def assert_runs(model, **options):
    assert_close(fuser.session(model, **options).run(None, {"x": X})[0], run(unpack_chain()))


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


def test_bench_takes_files_and_models_in_memory(tmp_path):
    fuser.fuse(unpack_chain(), tmp_path / "m.onnx")
    (measurement,) = fuser.bench(unpack_chain(), tmp_path / "m.onnx", rounds=1, threads=1).measurements
    assert [timing.model for timing in measurement.timings] == ["model 1", str(tmp_path / "m.onnx")]
    assert measurement.timings[0].speedup == 1
