"""A process for onnxruntime to run in, with limits, so that a crash or a runaway model ends only that.

The child holds one object. `Child` is the parent's handle: it sends (method, arguments), and gets back
(error, result). `multiprocessing` would not do, as it runs the caller's script again in the child.
"""

import atexit
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from fuser.errors import FuserError

_POLL_SECONDS = 0.05
_MOST_IDLE_BYTES = 400e6
_READY = b"onnx-fuser is ready\n"
_MEMORY, _TIME = "ONNX_FUSER_MEMORY_LIMIT", "ONNX_FUSER_TIME_LIMIT"
_LEAST_BYTES, _LEAST_SECONDS = 2e9, 30
# onnxruntime may fold 2-bit codes to float32, and hold a few copies while it does.
_BYTES_PER_BYTE, _SECONDS_PER_BYTE = 64, 1e-6
# Several sets of inputs and outputs are kept at a time, and compared in float64.
_ARRAYS_SHARE = 1 / 8


class LimitError(FuserError):
    """A model needs more memory or time than it may take."""


@dataclass(frozen=True)
class Limits:
    memory: float  # bytes
    seconds: float  # for one load, or one run

    @classmethod
    def for_job(cls, size: int) -> "Limits":
        """`size` is the bytes of the weights and of the inputs that the user asks for."""
        memory = min(_LEAST_BYTES + _BYTES_PER_BYTE * size, psutil.virtual_memory().total)
        seconds = _LEAST_SECONDS + _SECONDS_PER_BYTE * size
        return cls(_setting(_MEMORY, memory / 1e9) * 1e9, _setting(_TIME, seconds))

    def check_process(self, rss: int, seconds: float) -> None:
        if rss > self.memory:
            raise self._out_of_memory("it takes more than")
        if seconds > self.seconds:
            raise LimitError(
                f"it takes longer than the time limit of {self.seconds:.4g} s; to allow more, set {_TIME} "
                "to a number of seconds"
            )

    def check_arrays(self, size: int, what: str) -> None:
        if size > _ARRAYS_SHARE * self.memory:
            raise self._out_of_memory(f"{what} take {size / 1e9:.3g} GB, more than an eighth of")

    def _out_of_memory(self, start: str) -> LimitError:
        return LimitError(
            f"{start} the memory limit of {self.memory / 1e9:.3g} GB; to allow more, set {_MEMORY} "
            "to a number of GB"
        )


class Metered:
    """An engine that gives no more outputs, over all its runs, than the limits leave room for."""

    def __init__(self, limits: Limits, engine: Callable[..., Any], *arguments: object) -> None:
        self._limits, self._engine, self._returned = limits, engine(*arguments), 0

    def run(self, *arguments: object) -> Any:
        outputs = self._engine.run(*arguments)
        self._returned += sum(getattr(output, "nbytes", 0) for output in outputs.values())
        self._limits.check_arrays(self._returned, "its outputs")
        return outputs


def _setting(name: str, default: float) -> float:
    text = os.environ.get(name)
    try:
        value = float(text or default)
    except ValueError:
        value = math.nan
    if not value > 0:
        raise FuserError(f"{name} must be a number above zero, not {text!r}")
    return value


class Crash(FuserError):
    """The process that ran a model died."""


class Child:
    def __init__(self, *, quiet: bool = False, environment: Mapping[str, str] | None = None) -> None:
        """What a `quiet` one prints is dropped."""
        self.limits: Limits | None = None
        # Its imports come first, so that they count towards no limit.
        code = f"import fuser.run.engine, {__name__}; {__name__}.serve({os.getpid()})"
        # The child finds modules where this process does, and not in the current folder (-P).
        paths = (path or "." for path in sys.path if isinstance(path, str))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if quiet else None,
            env={**os.environ, **(environment or {}), "PYTHONPATH": os.pathsep.join(paths)},
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        # Python may print as it starts, for a debugger or a sitecustomize.
        any(line.endswith(_READY) for line in self._process.stdout or ())
        # In a virtual environment on Windows, the process that was started is only a launcher.
        self._python = psutil.Process(self.call("pid"))

    def hold(self, make: Callable[..., object], *arguments: object) -> None:
        """Have the child let go of its object, and make another."""
        self.call("hold", make, *arguments)

    def call(self, method: str, *arguments: object) -> Any:
        """Raises what the object's method does, or Crash or LimitError, after which the child is gone."""
        assert self._process.stdin and self._process.stdout
        with self._watched() as passed:
            try:
                pickle.dump((method, arguments), self._process.stdin, pickle.HIGHEST_PROTOCOL)
                self._process.stdin.flush()
                error, result = pickle.load(self._process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                raise passed[0] if passed else _crash(self._process.wait()) from None
            except BaseException:  # such as Ctrl-C, after which the answer would go to the next question
                self.close()
                raise
        if error := error or next(iter(passed), None):
            raise error
        return result

    @property
    def is_alive(self) -> bool:
        return self.exit_code is None

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def rss(self) -> int:
        return int(self._python.memory_info().rss)

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError):
            self._process.__exit__(None, None, None)
        self._process.wait()

    @contextmanager
    def _watched(self) -> Iterator[list[LimitError]]:
        """Gives a list that gets the limit for which the child was ended. Only Linux could set one on it."""
        passed: list[LimitError] = []
        done = threading.Event()

        def watch() -> None:
            seconds = 0.0  # counted, so that a suspended process is not charged for its sleep
            try:
                while self.limits and not done.wait(_POLL_SECONDS):
                    seconds += _POLL_SECONDS
                    self.limits.check_process(self.rss(), seconds)
            except LimitError as error:
                passed.append(error)
                self._process.kill()
                self._process.wait()
            except psutil.NoSuchProcess:
                return

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield passed
        finally:
            done.set()
            watcher.join()


def _crash(status: int) -> Crash:
    name = f" ({signal.strsignal(-status)})" if status < 0 else ""
    return Crash(f"onnxruntime crashed: the process that ran it died with status {status}{name}")


_idle: dict[tuple[object, ...], Child] = {}


@contextmanager
def borrowed(limits: Limits) -> Iterator[Child]:
    """A child that is kept for the next model, as starting one takes longer than checking a small model."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("ONNX_FUSER_"))
    folder = Path().stat()  # not its name, which a new folder may have taken
    key = os.getpid(), folder.st_dev, folder.st_ino, *settings
    child = _idle.pop(key, None)
    if child and not child.is_alive:
        child.close()
    child = child if child and child.is_alive else Child()
    child.limits = limits
    try:
        yield child
    finally:
        is_kept = False
        with suppress(FuserError):
            if child.is_alive:
                child.hold(object)  # the model's files may be about to be moved or removed
                _close_idle()
                is_kept = child.rss() < _MOST_IDLE_BYTES and _idle.setdefault(key, child) is child
        if not is_kept:
            child.close()


@atexit.register
def _close_idle() -> None:
    for key in list(_idle):
        if key[0] == os.getpid() and (child := _idle.pop(key, None)):  # after a fork, the rest are not ours
            child.close()


def serve(parent: int) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    # On Windows, Ctrl-C reaches this process too, and its end is what wakes the parent.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=[psutil.Process(parent)], daemon=True).start()
    held: object = None
    with suppress(EOFError, BrokenPipeError):
        os.write(replies.fileno(), _READY)
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            error, result = None, None
            try:
                if method == "hold":
                    held = None
                    held = arguments[0](*arguments[1:])
                else:
                    result = os.getpid() if method == "pid" else getattr(held, method)(*arguments)
            except FuserError as raised:
                error = raised
            pickle.dump((error, result), replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
            del arguments, error, result


def _end_with(parent: psutil.Process) -> None:
    """A model that never returns would outlive a parent that is killed."""
    # A parent stays a zombie while its own parent waits for the end of the stderr that we share.
    with suppress(psutil.NoSuchProcess):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    os._exit(1)
