"""Writes that leave the whole old file or the whole new one, whenever they are cut short."""

import errno
import hashlib
import os
import re
import secrets
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fuser.errors import FuserError, blaming, shown
from fuser.io.write.locks import locked
from fuser.storage.tensors import Bytes

STAGE_PREFIX = ".onnx-fuser-stage-"
SECONDS_TO_LOCK = 60
# A name in one of these folders stands for a device or an open file, wherever that leads.
_DEVICE_FOLDERS = re.compile(r"/dev(/fd)?|/proc/[0-9]+(/task/[0-9]+)?/fd")
_MOST_LINKS = 40
_LONGEST_NAME = 255
_WINDOWS = sys.platform == "win32"
# Windows refuses these names, or takes them for a device, for a part of a file, or for a shorter name.
_NO_NAME_ON_WINDOWS = re.compile(
    r'[\x00-\x1f<>:"|?*]|[. ]$|^(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|COM[1-9]|LPT[1-9]) *(\.|$)', re.IGNORECASE
)
_DELETE_ON_CLOSE: int = getattr(os, "O_TEMPORARY", 0)
SECONDS_IN_USE = 2.0
"""How long to wait for a file that Windows will not rename. Virus scanners open each new one for a moment."""


def check_output(output: str | os.PathLike[str]) -> None:
    """Fail now, and not after the work, if nothing can be written at this path."""
    path = Path(output)
    with blaming(path, "write it"):
        fault = None
        if "\0" in str(path):
            fault = "this is not a valid path"
        elif path.is_dir():
            fault = "this is a folder; name a file"
        elif _WINDOWS and _NO_NAME_ON_WINDOWS.search(path.name):
            fault = "Windows does not allow this name for a file"
        elif _WINDOWS and len(path.name) > _LONGEST_NAME:
            fault = "the name is too long"
        elif not path.parent.is_dir():
            fault = f"the folder {shown(path.parent)} does not exist"
        elif (path.exists() and not path.is_file()) or _leads_to_a_stream(path):
            fault = "this is not a regular file, but a device, a pipe or an open stream"
        elif path.exists() and not path.is_symlink() and not os.access(path, os.W_OK):
            fault = "the file is read-only"
        if fault:
            raise FuserError(f"{shown(path)}: cannot write it: {fault}")
        _try_writing(path.parent)


def _try_writing(folder: Path) -> None:
    if _WINDOWS:  # there, tempfile takes a refusal for a name in use, and tries others for hours
        os.close(os.open(_new_name(folder), os.O_CREAT | os.O_EXCL | os.O_WRONLY | _DELETE_ON_CLOSE))
    else:
        tempfile.TemporaryFile(dir=folder).close()


def _new_name(folder: Path) -> Path:
    return folder.absolute() / f"{STAGE_PREFIX}{secrets.token_hex(4)}"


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


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def copy_mode(old: Path, new: Path) -> None:
    """A private file stays private when it is replaced."""
    with suppress(OSError):
        new.chmod(stat.S_IMODE(old.stat().st_mode) | stat.S_IWUSR)


def commit(staged: Path, output: Path) -> None:
    """A symbolic link is replaced, not followed: its target may be a cache's blob, named by its content."""
    copy_mode(output, staged)
    move(staged, output)
    sync_folder(output.parent)


def move(source: Path, target: Path, *, replace: bool = True) -> None:
    """Rename a file or a folder. Without `replace`, Windows refuses a name that is taken."""
    deadline = time.monotonic() + SECONDS_IN_USE
    while True:
        try:
            (source.replace if replace else source.rename)(target)
            return
        except PermissionError as error:
            if not _WINDOWS:
                raise
            if time.monotonic() >= deadline:
                raise PermissionError(errno.EACCES, f"{error.strerror}; is it open in a program?") from None
            time.sleep(SECONDS_IN_USE / 40)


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
    stage = _new_name(output.parent)
    # On Windows, files made in a private folder stay private when they are moved out of it.
    stage.mkdir(0o777 if _WINDOWS else 0o700)
    try:
        with locked(stage, SECONDS_TO_LOCK):
            yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _sweep(folder: Path) -> None:
    for stage in folder.glob(f"{STAGE_PREFIX}*"):
        # One that is new and empty may belong to a run that has yet to lock it.
        with suppress(OSError):
            if any(stage.iterdir()) or time.time() - stage.stat().st_mtime > SECONDS_TO_LOCK:
                with locked(stage, 0) as abandoned:
                    if abandoned:
                        shutil.rmtree(stage)
