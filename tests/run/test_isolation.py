"""A model that crashes onnxruntime, never ends or takes all memory is an error, and costs nothing else."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import fuser
from fuser import FuserError
from fuser.cli import main
from fuser.run import isolation
from fuser.run.inputs.feeds import Feeder
from fuser.run.isolation import Limits
from fuser.run.measured import MeasuredModel
from fuser.run.verify import modes
from tests.run.builders import decoder, mlp, parsed, saved
from tests.run.crashing import AbortsWhenOptimizing, AbortsWhenRunning

pytestmark = pytest.mark.slow

ENDLESS = """(float[n] x) => (float[n] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = body (int64 i, bool on, float[n] a) => (bool go, float[n] b) {
        go = Identity(on) b = Neg(a) }> }"""
# The size depends on an input, so nothing is folded.
GREEDY = """(int64[1] n) => (float[?] y) <int64[1] size = {%d}>
    { count = Mul(size, n) big = ConstantOfShape<value = float[1] {1}>(count) y = %s(big) }"""


@pytest.mark.parametrize(
    ("engine", "code", "culprit"),
    [(AbortsWhenOptimizing, 1, "the result is unusable"), (AbortsWhenRunning, 2, "as the reference")],
)
def test_a_crash_is_an_error_and_the_old_output_stays(tmp_path, monkeypatch, capsys, engine, code, culprit):
    source, output = saved(mlp(), tmp_path / "a.onnx"), tmp_path / "b.onnx"
    output.write_bytes(b"earlier")
    with monkeypatch.context() as patch:
        patch.setattr(modes, "Engine", engine)
        assert main(["fuse", str(source), str(output), "--check"]) == code
    message = capsys.readouterr().err
    assert culprit in message and "onnxruntime crashed" in message
    assert output.read_bytes() == b"earlier" and sorted(tmp_path.iterdir()) == [source, output]
    assert fuser.verify(source, source).passed


@pytest.mark.parametrize("measure", [fuser.verify, fuser.bench])
@pytest.mark.parametrize(
    ("text", "setting", "value", "message"),
    [
        (ENDLESS, "ONNX_FUSER_TIME_LIMIT", "1", "longer than the time limit of 1 s"),
        (GREEDY % (2 * 10**8, "ReduceSum"), "ONNX_FUSER_MEMORY_LIMIT", "0.25", "the memory limit of 0.25 GB"),
    ],
)
def test_a_run_past_a_limit_is_ended(monkeypatch, measure, text, setting, value, message):
    monkeypatch.setenv(setting, value)
    children = set(psutil.Process().children())
    with pytest.raises(FuserError, match=f"{message}; to allow more, set {setting}"):
        measure(parsed(text), parsed(text))
    assert set(psutil.Process().children()) <= children


def test_a_result_past_a_limit_is_named(monkeypatch):
    monkeypatch.setenv("ONNX_FUSER_TIME_LIMIT", "1")
    with pytest.raises(FuserError, match=r"the result cannot be checked: .* time limit"):
        fuser.verify(parsed("(float[n] x) => (float[n] y) { y = Neg(x) }"), parsed(ENDLESS))


def test_outputs_count_towards_the_limit_which_can_be_raised(monkeypatch):
    model = parsed(GREEDY % (2 * 10**7, "Neg"))
    monkeypatch.setenv("ONNX_FUSER_MEMORY_LIMIT", "0.6")
    with pytest.raises(FuserError, match=r"its outputs take 0\.08 GB"):
        fuser.verify(model, model)
    monkeypatch.setenv("ONNX_FUSER_MEMORY_LIMIT", "0.7")
    assert fuser.verify(model, model).passed


@pytest.mark.parametrize("measure", [fuser.verify, fuser.bench])
def test_a_huge_declared_input_is_never_made(measure):
    model = parsed("(float[n, 40000, 40000] x) => (float[n, ?, ?] y) { y = Neg(x) }")
    with pytest.raises(FuserError, match=r"cannot make input 'x' of shape .* memory limit of 2 GB"):
        measure(model, model)


def test_the_limits_grow_with_the_weights_and_with_what_is_asked_for():
    total, large = psutil.virtual_memory().total, Limits.for_job(4 * 10**9)  # 7B weights of 4 bits
    assert large.memory == pytest.approx(min(258e9, total)) and large.seconds > 3600
    subject = MeasuredModel(decoder(), "model", None)
    least = Feeder(subject).limits
    for asked in ({"input_shapes": {"input_ids": (1, 2048)}}, {"depth": 2048}):
        assert Feeder(subject, **asked).limits.seconds > least.seconds + 500


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_a_limit_must_be_a_positive_number(monkeypatch, value):
    monkeypatch.setenv("ONNX_FUSER_TIME_LIMIT", value)
    with pytest.raises(FuserError, match="ONNX_FUSER_TIME_LIMIT must be a number above zero"):
        fuser.verify(mlp(), mlp())


def test_one_process_serves_many_checks_and_is_replaced_if_it_dies():
    assert fuser.verify(mlp(), mlp("stock")).passed
    (child,) = isolation._idle.values()
    assert fuser.verify(decoder(), decoder("stock")).passed
    assert list(isolation._idle.values()) == [child]
    child.close()
    assert fuser.verify(mlp(), mlp("stock")).passed


def test_threads_can_check_at_once():
    results = [mlp("stock"), mlp("stock", faults={"second": "scale"})] * 2
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda each: fuser.verify(mlp(), each).passed, results)) == [True, False] * 2


def test_a_script_needs_no_main_guard_and_leaves_no_process(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, psutil, fuser\n"
        "print(fuser.verify(sys.argv[1], sys.argv[1]).passed, psutil.Process().children()[0].pid)"
    )
    command = [sys.executable, script, saved(mlp(), tmp_path / "a.onnx")]
    passed, pid = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert passed == "True" and not psutil.pid_exists(int(pid))


def test_a_folder_that_is_made_anew_is_the_current_one(tmp_path, monkeypatch):
    folder = tmp_path / "work"
    for _ in range(2):
        folder.mkdir()
        monkeypatch.chdir(folder)
        saved(mlp(), folder / "a.onnx")
        assert fuser.verify("a.onnx", "a.onnx").passed
        monkeypatch.chdir(tmp_path)
        if sys.platform == "win32":  # it removes no folder that a process is in
            isolation._close_idle()
        shutil.rmtree(folder)


def test_python_may_print_as_it_starts_and_have_a_path_object_to_search(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Hello', end='', flush=True)")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path, tmp_path])
    isolation._close_idle()
    assert fuser.verify(mlp(), mlp("stock")).passed


def test_the_limits_leave_room_for_an_input_of_a_fixed_size():
    model = parsed("(float[1, 3, 1080, 1920] x) => (float[1, 3, ?, ?] y) { y = Neg(x) }")
    assert Feeder(MeasuredModel(model, "model", None)).limits == Limits.for_job(4 * 3 * 1080 * 1920)


def test_an_endless_model_ends_with_a_parent_that_is_killed(tmp_path):
    script = (
        "import sys, fuser.run.engine as engine, fuser.run.isolation as isolation, numpy\n"
        "child = isolation.Child(); child.hold(engine.Engine, sys.argv[1], engine.SessionSettings())\n"
        "print(flush=True); child.call('run', {'x': numpy.ones(1, 'f')})"
    )
    command = [sys.executable, "-c", script, saved(parsed(ENDLESS), tmp_path / "a.onnx")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        parent.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            parent.wait(0.5)
        parent.kill()
        assert parent.communicate(timeout=60) == (b"", b"")  # the pipes end when the child does
