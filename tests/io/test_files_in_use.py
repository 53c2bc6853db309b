"""Files that a program has open or mapped, locks, and names. Windows is the strict one in all of these."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest

import fuser
from fuser.io.write import atomic
from fuser.io.write.atomic import locked
from tests.io.models import TOLERANCE, X, assert_computes, contents, first_output, unpack_chain, write
from tests.running import assert_close, session

windows = pytest.mark.skipif(sys.platform != "win32", reason="other systems allow this")


@pytest.mark.parametrize("seed", [0, 1], ids=["the same weights", "other weights"])
def test_writing_over_a_model_that_a_session_has_mapped(seed, tmp_path):
    output = tmp_path / "m.onnx"
    fuser.fuse(unpack_chain(), output, save_as_external_data=True)
    running = session(output)
    fuser.fuse(unpack_chain(seed), output, save_as_external_data=True)
    assert_computes(output, unpack_chain(seed))
    assert_close(running.run(None, {"x": X})[0], first_output(unpack_chain()), TOLERANCE)


@pytest.mark.parametrize("passes", [True, False])
def test_a_check_in_place_lets_go_of_both_models(passes, tmp_path):
    path = write(unpack_chain(), tmp_path / "m.onnx", lambda name: "m.onnx.data")
    before = contents(tmp_path)
    if passes:
        assert fuser.fuse(path, path, check=True).verification.passed
        assert len(contents(tmp_path)) == 2
        assert "m.onnx.data" not in contents(tmp_path)
    else:
        with pytest.raises(fuser.CheckError):
            fuser.fuse(path, path, accuracy="int8", check=True, rtol=0, atol=1e-9)
        assert contents(tmp_path) == before


@windows
def test_an_output_that_stays_open_is_refused_and_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "SECONDS_IN_USE", 0)
    path = write(unpack_chain(), tmp_path / "m.onnx", lambda name: "m.onnx.data")
    before = contents(tmp_path)
    with path.open("rb"), pytest.raises(fuser.FuserError, match="open in a program"):
        fuser.fuse(path, path)
    assert contents(tmp_path) == before


def test_an_output_that_is_open_for_a_moment_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "SECONDS_IN_USE", 20)
    (tmp_path / "note").write_text("old")
    closing = threading.Timer(0.2, (tmp_path / "note").open("rb").close)
    closing.start()
    atomic.write_text(tmp_path / "note", "new")
    closing.join()
    assert contents(tmp_path) == {"note": b"new"}


@windows
@pytest.mark.parametrize("name", ["NUL", "con.onnx", "m.onnx.", "m.onnx ", "m.onnx:part", "what?.onnx"])
def test_a_name_that_windows_takes_for_something_else(name, tmp_path):
    with pytest.raises(fuser.FuserError, match="does not allow this name"):
        fuser.fuse(unpack_chain(), tmp_path / name)
    assert not contents(tmp_path)


def test_a_name_in_another_case_does_not_hide_the_inputs_data(tmp_path):
    path = write(unpack_chain(), tmp_path / "m.onnx", lambda name: "weights.bin")
    if (tmp_path / "WEIGHTS.BIN").exists():
        with pytest.raises(fuser.FuserError, match="the input's weights are in this file"):
            fuser.fuse(path, tmp_path / "WEIGHTS.BIN")
    else:
        fuser.fuse(path, tmp_path / "WEIGHTS.BIN")
    assert_computes(path, unpack_chain())


def test_data_that_a_backup_names_in_another_case_is_kept(tmp_path):
    write(unpack_chain(), tmp_path / "BACKUP.ONNX", lambda name: "M.ONNX.DATA")
    path = write(unpack_chain(), tmp_path / "m.onnx", lambda name: "m.onnx.data")
    fuser.fuse(path, path)
    assert_computes(tmp_path / "BACKUP.ONNX", unpack_chain())


@pytest.mark.slow
def test_a_lock_keeps_others_out_until_its_process_is_killed(tmp_path):
    script = (
        "import pathlib, sys; from fuser.io.write.atomic import locked\n"
        "with locked(pathlib.Path(sys.argv[1]), 0) as held: print(held, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as holder:
        assert holder.stdout.readline().strip() == b"True"
        with pytest.raises(TimeoutError), locked(tmp_path / ".." / tmp_path.name, 0):
            pass
        holder.kill()
    with locked(tmp_path, 10) as held:
        assert held
