"""Advisory locks on folders. The system lets go of one when its process dies."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_RETRY_SECONDS = 0.02

Release = Callable[[], object]


@contextmanager
def locked(folder: Path, seconds: float) -> Iterator[bool]:
    """Whether this process holds the folder, which it cannot where the file system has no such locks.

    Raises TimeoutError if another process still holds it after that many seconds.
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
    import hashlib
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
