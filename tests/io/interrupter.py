"""Saves over a model again and again, each time sending itself a real signal one system call later.

Usage: python -m tests.io.interrupter SIGNAL FOLDER. Each round is a process of its own that works in
a numbered copy of FOLDER/start.
"""

import itertools
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import onnx_ir as ir

from fuser import io

# Only these change what is on the disk.
EFFECTS = {"mkdir", "open", "write", "flush", "fsync", "chmod", "rename", "replace", "unlink", "rmdir"}


def save_until(moment, number, folder):
    source = io.load(folder / "m.onnx")
    head = source.model.graph.initializers["head"]
    head.const_value = ir.Tensor(-head.const_value.numpy(), name="head")
    moments = itertools.count()

    def watch(frame, event, function):
        if event == "c_return" and function.__name__ in EFFECTS and next(moments) == moment:
            signal.raise_signal(number) if number == signal.SIGINT else os.kill(os.getpid(), number)

    sys.setprofile(watch)
    io.save(source.model, folder / "m.onnx", source=source)
    sys.setprofile(None)
    return next(moments) <= moment


def one_round(moment, number, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        os._exit(0 if save_until(moment, number, folder) else 130)
    except KeyboardInterrupt:
        os._exit(130)


def main(number, root):
    processes = multiprocessing.get_context("spawn" if sys.platform == "win32" else "fork")
    for moment in itertools.count():
        folder = shutil.copytree(root / "start", root / str(moment))
        child = processes.Process(target=one_round, args=(moment, number, folder))
        child.start()
        child.join()
        if abs(child.exitcode) not in (130, number):
            sys.exit(child.exitcode)


if __name__ == "__main__":
    main(signal.Signals[sys.argv[1]], Path(sys.argv[2]))
