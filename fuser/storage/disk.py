"""Reads parts of a file later on, provided that it is still the same file."""

import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fuser.errors import FuserError, blaming, shown
from fuser.storage.tensors import Payload

HELD_BYTES = 16 << 20


class FileVersion(NamedTuple):
    """What tells a file from the one that replaces it, and from itself once it is edited."""

    path: Path
    identity: tuple[int, ...]

    @classmethod
    def of(cls, path: Path, status: os.stat_result) -> "FileVersion":
        return cls(path, (status.st_ino, status.st_size, status.st_mtime_ns))

    def is_current(self) -> bool:
        try:
            return self == self.of(self.path, self.path.stat())
        except OSError:
            return False


class DiskFile:
    """Opens the file for each read and maps nothing.

    So a model may have thousands of data files, pages do not pile up in the process, and a file that
    shrinks gives an error and not a bus fault.
    """

    def __init__(self, path: Path, *, hold_if_small: bool = False) -> None:
        self.path = path.resolve()
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            self._held = file.read() if hold_if_small and status.st_size <= HELD_BYTES else None
        self.size = status.st_size if self._held is None else len(self._held)
        self.version = FileVersion.of(self.path, status)

    def read(self, offset: int, size: int) -> bytes:
        if self._held is not None:
            return self._held[offset : offset + size]
        with blaming(self.path, "read it"), self.path.open("rb") as file:
            file.seek(offset)
            data = file.read(size)
            if len(data) != size or FileVersion.of(self.path, os.fstat(file.fileno())) != self.version:
                raise FuserError(f"{shown(self.path)}: the file changed while it was in use")
        return data

    def span(self, offset: int, size: int) -> Payload:
        return Payload(size, partial(self.read, offset, size), partial(self.read, offset))
