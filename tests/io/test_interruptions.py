"""After a kill, Ctrl-C or a full disk, the path holds the whole old model or the whole new one."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import fuser
from fuser import io
from fuser.cli import main
from fuser.storage import spool
from tests.io.models import (
    assert_computes,
    contents,
    first_output,
    info,
    tensor,
    unpack_chain,
    write,
)

ROOT = Path(__file__).parents[2]
WINDOWS = sys.platform == "win32"
KILL = signal.SIGTERM if WINDOWS else signal.SIGKILL  # neither can be caught


@pytest.mark.slow
@pytest.mark.parametrize("name", [KILL.name, "SIGINT"])
def test_signal_after_every_system_call(name, tmp_path):
    start = tmp_path / "start"
    write(unpack_chain(), start / "m.onnx", lambda _: "m.onnx.data")
    old = first_output(start / "m.onnx")
    new = -old
    command = [sys.executable, "-m", "tests.io.interrupter", name, tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)

    outcomes = []
    for moment in range(len(list(tmp_path.iterdir())) - 1):
        folder = tmp_path / str(moment)
        found = first_output(folder / "m.onnx")
        outcomes.append(np.array_equal(found, new))
        assert outcomes[-1] or np.array_equal(found, old)
        if name == "SIGINT" and not outcomes[-1]:
            assert {k: v for k, v in contents(folder).items() if v is not None} == contents(start)
        # The next write in this folder clears away a killed run's files.
        io.write_text(folder / "note", "")
        assert not list(folder.glob(".*/*"))
    assert outcomes == sorted(outcomes)
    assert outcomes.count(False) > 8 and outcomes.count(True) > 2


@pytest.mark.slow
@pytest.mark.parametrize("number", [KILL] if WINDOWS else [KILL, signal.SIGINT])
def test_command_signalled_while_it_writes(number, tmp_path):
    model = unpack_chain()
    model.graph.initializer.append(tensor("ballast", np.ones(16 << 20, np.float32)))
    model.graph.output.append(info("ballast", [16 << 20]))
    path = write(model, tmp_path / "m.onnx", lambda _: "m.onnx.data")
    with subprocess.Popen(
        [sys.executable, "-m", "fuser", "fuse", path, path],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=None if WINDOWS else lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not any(name.name.startswith(".") for name in tmp_path.iterdir()):
            try:
                process.wait(0.002)
                break
            except subprocess.TimeoutExpired:
                continue
        process.send_signal(number)
        _, errors = process.communicate()
    # On a busy machine the command may have finished first.
    assert process.returncode in (1 if WINDOWS else -number, 130, 0), errors
    assert "Traceback" not in errors or process.returncode == -signal.SIGINT
    assert_computes(path, unpack_chain())


@contextmanager
def size_limit(size):
    """The kernel refuses to let a file grow past this, as on a full disk."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    # A module imported meanwhile would leave a truncated .pyc behind.
    with mock.patch.object(sys, "dont_write_bytecode", True):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("limit", [0, 5000, 9000])
def test_size_limit(limit, external, tmp_path, capsys):
    path = write(unpack_chain(), tmp_path / "m.onnx", (lambda _: "m.onnx.data") if external else None)
    before = contents(tmp_path)
    with size_limit(limit):
        code = main(["fuse", str(path), str(path)])
    assert (code, capsys.readouterr().err) == (2, f"onnx-fuser: {path}: cannot write it: File too large\n")
    assert contents(tmp_path) == before


def test_size_limit_after_the_data_is_written(tmp_path):
    model = unpack_chain()
    model.doc_string = "long" * 20_000
    path = write(model, tmp_path / "m.onnx", lambda _: "m.onnx.data")
    before = contents(tmp_path)
    with pytest.raises(fuser.FuserError, match="File too large"), size_limit(50_000):
        fuser.fuse(path, path)
    assert contents(tmp_path) == before


def test_size_limit_while_spooling(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 0)
    with pytest.raises(fuser.FuserError, match="temporary file: File too large"), size_limit(2000):
        fuser.fuse(unpack_chain(), tmp_path / "m.onnx")
    assert not contents(tmp_path)


def test_size_limit_keeps_the_old_text(tmp_path):
    io.write_text(tmp_path / "report.json", "old")
    with pytest.raises(fuser.FuserError, match="File too large"), size_limit(100):
        io.write_text(tmp_path / "report.json", "new" * 100)
    assert contents(tmp_path) == {"report.json": b"old"}
