"""What only a real process shows: imports, terminals, pipes and signals."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from fuser.cli.console import progress_bar

COMMAND = (sys.executable, "-m", "fuser")
posix = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX terminal")


@pytest.mark.parametrize("line", ["", "--help", "fuse -h", "--version"])
def test_help_loads_no_heavy_library(line):
    command = [sys.executable, "-X", "importtime", "-m", "fuser", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "onnx-fuser" in done.stdout
    assert "typer" in imported
    assert imported.isdisjoint({"numpy", "onnx", "onnx_ir", "onnxruntime", "networkx"})


@pytest.mark.slow
@posix
def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(tmp_path):
    screen, terminal = os.openpty()
    command, environment = [*COMMAND, "fuse", tmp_path / "good.onnx"], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        os.close(terminal)
        drawn = b""
        with contextlib.suppress(OSError):  # How Linux says that the other end is closed.
            while chunk := os.read(screen, 4096):
                drawn += chunk
        os.close(screen)
        piped = process.stdout.read()
    assert b"Fusing" in drawn
    assert piped.startswith(b"Fused 2 of 2")
    assert b"\x1b" not in piped


@pytest.mark.slow
@pytest.mark.parametrize("line", ["--help", "targets"])
def test_a_closed_pipe_ends_quietly(line):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, line], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_output_to_a_full_disk_gets_one_line():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*COMMAND, "--version"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_a_log_gets_a_line_of_progress_a_minute(capsys, monkeypatch):
    seconds = iter([0, 59, 61, 100, 3725])
    monkeypatch.setattr("fuser.cli.console.monotonic", lambda: next(seconds))
    with progress_bar("Fusing") as progress:
        for done in range(1, 5):
            progress(done, 4)
    lines = "onnx-fuser: fusing: 50% after 0:01:01\nonnx-fuser: fusing: 99% after 1:02:05\n"
    assert capsys.readouterr() == ("", lines)


def test_ctrl_c_gets_one_line_and_writes_nothing(cli, monkeypatch):
    @contextlib.contextmanager
    def interrupting(label, **_):
        yield lambda done, total: signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("fuser.cli.commands.progress_bar", interrupting)
    # A test run in the background starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert cli("fuse good.onnx out.onnx") == (130, "", "onnx-fuser: interrupted\n")
    finally:
        signal.signal(signal.SIGINT, before)
    assert not list(Path().glob("*out*"))


@pytest.mark.slow
def test_a_name_that_the_terminal_cannot_encode(tmp_path):
    model = onnx.load(tmp_path / "mixed.onnx")
    for node in model.graph.node:
        node.name += "層"
    onnx.save(model, tmp_path / "mixed.onnx")
    command, environment = [*COMMAND, "explain", tmp_path / "mixed.onnx"], {"PYTHONIOENCODING": "ascii"}
    assert (
        b"\\u5c64"
        in subprocess.run(command, capture_output=True, check=True, env=os.environ | environment).stdout
    )


@pytest.mark.slow
def test_output_that_is_redirected_under_a_windows_code_page(tmp_path):
    def output_of(*command):
        environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
        return subprocess.run(command, capture_output=True, check=True, env=environment).stdout

    name = "模型 é"
    assert b"--target" in output_of(*COMMAND, "fuse", "--help")
    assert b"Wrote" in output_of(*COMMAND, "fuse", tmp_path / "good.onnx", tmp_path / f"{name}.onnx")
    assert (tmp_path / f"{name}.onnx").is_file()
    # A profile, which is printed this way, must be UTF-8 to be read again.
    script = f"from fuser.cli.console import emit; emit({name!a})"
    assert output_of(sys.executable, "-c", script) == name.encode()
