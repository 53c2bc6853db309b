"""Runs cases in a child process, so that a crash or a hang is a finding like any other."""

import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from fuser.errors import FuserError
from fuser.probing.cases import Case, Finding, to_json
from fuser.targets import LayerForm

_START_SECONDS = 120.0


def child_command(backend: str) -> list[str]:
    # -P keeps the user's working folder off the child's import path.
    return [sys.executable, "-P", "-m", "fuser.probing.child", backend]


class _Lost(Exception):
    """The child gave no answer, and is gone."""


class Runner:
    """Starts another child whenever the last one dies."""

    def __init__(self, command: Sequence[str], timeout: float = 60.0) -> None:
        self._command = command
        self._timeout = timeout
        self._child: subprocess.Popen[str] | None = None
        self._answers: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.version = self.device = ""

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def judge(self, case: Case | LayerForm) -> Finding:
        try:
            return Finding(**self._ask(to_json(case)))
        except _Lost as lost:
            return Finding("crashed", f"the runtime {lost}")

    def fuses_at_load(self) -> bool:
        try:
            return bool(self._ask('"fuses_at_load"')["fuses_at_load"])
        except _Lost:
            return False

    def _ask(self, request: str) -> dict[str, Any]:
        child = self._child or self._start()
        with suppress(OSError):  # A dead child shows up as a missing answer.
            print(request, file=child.stdin, flush=True)
        return self._receive(self._timeout)

    def _start(self) -> "subprocess.Popen[str]":
        search = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]
        self._child = child = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search))},
        )
        self._answers = queue.SimpleQueue()
        threading.Thread(target=_forward, args=(child.stdout, self._answers), daemon=True).start()
        try:
            greeting = self._receive(_START_SECONDS)
        except _Lost as lost:
            raise FuserError(f"cannot probe: before it ran any model, the runtime {lost}") from None
        if "error" in greeting:
            self._stop()
            raise FuserError(greeting["error"])
        self.version, self.device = greeting["version"], greeting["device"]
        return child

    def _receive(self, timeout: float) -> dict[str, Any]:
        try:
            line = self._answers.get(timeout=timeout)
        except queue.Empty:
            self._stop()
            raise _Lost(f"hung for {timeout:g} s") from None
        if not line:
            raise _Lost(f"crashed with exit code {self._stop(grace=5)}")
        return dict(json.loads(line))

    def _stop(self, grace: float = 0) -> int | None:
        child, self._child = self._child, None
        if child is None:
            return None
        with suppress(subprocess.TimeoutExpired):
            child.wait(grace)
        child.kill()
        with suppress(OSError):
            assert child.stdin is not None
            child.stdin.close()
        return child.wait()


def _forward(stream: IO[str], answers: "queue.SimpleQueue[str]") -> None:
    with stream:
        for line in stream:
            answers.put(line)
    answers.put("")
