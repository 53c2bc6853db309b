"""Writes a folder again and again, each time sending itself a real signal one system call later.

Usage: python -m tests.fusing.interrupter SIGNAL absent|written|unexchangeable FOLDER. Each round is a forked
process that writes FOLDER/NUMBER/out.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

from fuser.io.folders import writing
from fuser.io.folders.record import Origin

EFFECTS = {"mkdir", "link", "rename", "replace", "unlink", "rmdir", "fsync"}
OLD = {"a.onnx": b"old", "b.onnx": b"old", "config.json": b"old", "gone/data": b"old"}
NEW = {"a.onnx": b"new", "b.onnx": b"new", "config.json": b"new", "sub/data": b"new"}
THEIRS = {"notes.txt": b"mine"}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def write_folder(out, files):
    with writing.writing(out, Origin("place", "content", frozenset()), {}) as (stage, _):
        fill(stage, files)


def write_until(moment, number, out):
    moments = itertools.count()

    def watch(frame, event, function):
        exchanged = event == "return" and frame.f_code.co_name == "_exchange"
        if (exchanged or (event == "c_return" and function.__name__ in EFFECTS)) and next(moments) == moment:
            os.kill(os.getpid(), number)

    sys.setprofile(watch)
    write_folder(out, NEW)
    sys.setprofile(None)
    return next(moments) <= moment


def main(number, start, root):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if start == "unexchangeable":
        writing._MOST_ENTRIES = 0
    for moment in itertools.count():
        out = root / str(moment) / "out"
        out.parent.mkdir()
        if start != "absent":
            write_folder(out, OLD)
            fill(out, THEIRS)
        if (child := os.fork()) == 0:
            try:
                os._exit(0 if write_until(moment, number, out) else 130)
            except KeyboardInterrupt:
                os._exit(130)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code not in (130, -number):
            sys.exit(code)


if __name__ == "__main__":
    main(signal.Signals[sys.argv[1]], sys.argv[2], Path(sys.argv[3]))
