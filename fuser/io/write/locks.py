"""Advisory locks on folders. The system lets go of one when its process dies."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_RETRY_SECONDS = 0.02


@contextmanager
def locked(folder: Path, seconds: float) -> Iterator[bool]:
    """Whether this process holds the folder, which it cannot where the system has no such locks.

    Raises TimeoutError if another process still holds it after that many seconds.
    """
    if sys.platform == "win32" or not os.access(folder, os.R_OK):
        yield False
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield _acquire(descriptor, time.monotonic() + seconds)
    finally:
        os.close(descriptor)


def _acquire(descriptor: int, deadline: float) -> bool:
    import fcntl

    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise TimeoutError(errno.ETIMEDOUT, "another program holds a lock on its folder") from None
            time.sleep(_RETRY_SECONDS)
        except OSError:
            return False
        else:
            return True
