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
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fuser.errors import FuserError, blaming, shown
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
_RETRY_SECONDS = 0.02

Release = Callable[[], object]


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


@contextmanager
def locked(folder: Path, seconds: float) -> Iterator[bool]:
    """Whether this process holds the folder, which it cannot where the file system has no such locks.

    The lock is advisory, and the system lets go of it when its process dies. Raises TimeoutError if another
    process still holds it after that many seconds.
    """
    release = _acquire(folder, time.monotonic() + seconds)
    try:
        yield release is not None
    finally:
        if release is not None:
            release()


def _acquire(folder: Path, deadline: float) -> Release | None:
    while True:
        try:
            return _take(folder)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise TimeoutError(errno.ETIMEDOUT, "another program holds a lock on its folder") from None
            time.sleep(_RETRY_SECONDS)
        except OSError:
            return None


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _ACCESS_DENIED, _ALREADY_EXISTS = 5, 183
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateMutexW.argtypes = [wintypes.LPVOID, wintypes.BOOL, wintypes.LPCWSTR]
    _kernel.CreateMutexW.restype = wintypes.HANDLE
    _kernel.CloseHandle.argtypes = [wintypes.HANDLE]

    def _take(folder: Path) -> Release:
        """Windows cannot lock a folder. Whoever creates the kernel object that is named after it holds it."""
        real = folder.resolve()
        if real.drive.startswith("\\\\"):
            raise OSError(errno.ENOLCK, "other machines would not see the lock")
        digest = hashlib.sha256(os.fsencode(os.path.normcase(real))).hexdigest()
        ctypes.set_last_error(0)
        handle = _kernel.CreateMutexW(None, False, f"Global\\onnx-fuser-{digest}")
        error = ctypes.get_last_error()
        if handle and error != _ALREADY_EXISTS:
            return lambda: _kernel.CloseHandle(handle)
        if handle:
            _kernel.CloseHandle(handle)
        # Another user's object may not even be opened.
        raise BlockingIOError if error in (_ALREADY_EXISTS, _ACCESS_DENIED) else ctypes.WinError(error)

else:
    import fcntl

    def _take(folder: Path) -> Release:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException:
            os.close(descriptor)
            raise
        return lambda: os.close(descriptor)
