"""Writes that leave the whole old file or the whole new one, whenever they are cut short."""

import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fuser.errors import FuserError
from fuser.io.write.locks import locked
from fuser.storage.faults import blaming, shown
from fuser.storage.tensors import Bytes

_STAGE_PREFIX = ".onnx-fuser-stage-"
SECONDS_TO_LOCK = 60
# A name in one of these folders stands for a device or an open file, wherever that leads.
_DEVICE_FOLDERS = re.compile(r"/dev(/fd)?|/proc/[0-9]+(/task/[0-9]+)?/fd")
_MOST_LINKS = 40


def check_output(output: str | os.PathLike[str]) -> None:
    """Fail now, and not after the work, if nothing can be written at this path."""
    path = Path(output)
    with blaming(path, "write it"):
        fault = None
        if "\0" in str(path):
            fault = "this is not a valid path"
        elif path.is_dir():
            fault = "this is a folder; name a file"
        elif not path.parent.is_dir():
            fault = f"the folder {shown(path.parent)} does not exist"
        elif (path.exists() and not path.is_file()) or _leads_to_a_stream(path):
            fault = "this is not a regular file, but a device, a pipe or an open stream"
        elif path.exists() and not path.is_symlink() and not os.access(path, os.W_OK):
            fault = "the file is read-only"
        if fault:
            raise FuserError(f"{shown(path)}: cannot write it: {fault}")
        tempfile.TemporaryFile(dir=path.parent).close()


def _leads_to_a_stream(path: Path) -> bool:
    """`/dev/stdout` looks like a regular file while it is redirected to one."""
    for _ in range(_MOST_LINKS):
        if _DEVICE_FOLDERS.fullmatch(os.path.realpath(path.parent)):
            return True
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return False


def write_text(path: str | os.PathLike[str], text: str) -> None:
    output = Path(path)
    check_output(output)
    with blaming(output, "write it"), staging(output) as stage:
        write_synced(stage / output.name, [text.encode(errors="backslashreplace")])
        commit(stage / output.name, output)


def write_synced(path: Path, pieces: Iterable[Bytes]) -> None:
    with path.open("wb") as file:
        for piece in pieces:
            file.write(piece)
            del piece  # or it would still be held while the next is read
        file.flush()
        os.fsync(file.fileno())


def copy_mode(old: Path, new: Path) -> None:
    """A private file stays private when it is replaced."""
    with suppress(OSError):
        new.chmod(stat.S_IMODE(old.stat().st_mode) | stat.S_IWUSR)


def commit(staged: Path, output: Path) -> None:
    """A symbolic link is replaced, not followed: its target may be a cache's blob, named by its content."""
    copy_mode(output, staged)
    staged.replace(output)
    sync_folder(output.parent)


def sync_folder(folder: Path) -> None:
    """Make renames durable, where the platform and the file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def staging(output: Path) -> Iterator[Path]:
    """A hidden folder beside the output, gone afterwards. Those of killed runs are removed first."""
    _sweep(output.parent)
    stage = Path(tempfile.mkdtemp(prefix=_STAGE_PREFIX, dir=output.parent)).absolute()
    try:
        with locked(stage, SECONDS_TO_LOCK):
            yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _sweep(folder: Path) -> None:
    for stage in folder.glob(f"{_STAGE_PREFIX}*"):
        # One that is new and empty may belong to a run that has yet to lock it.
        with suppress(OSError):
            if any(stage.iterdir()) or time.time() - stage.stat().st_mtime > SECONDS_TO_LOCK:
                with locked(stage, 0) as abandoned:
                    if abandoned:
                        shutil.rmtree(stage)
