"""Holds new weights until the model is saved, on disk once there are many."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.errors import blaming
from fuser.storage.tensors import SMALL_BYTES, Bytes, Payload, StoredTensor, raw_size

MEMORY_BYTES = 32 << 20


class Spool:
    """A store of tensors that lives as long as they do. Any thread may add and read.

    Its file has no name, or on Windows is deleted when closed, so nothing is left after a kill. It lies
    beside `near`, the output, because that disk has to hold the weights anyway, while the temporary folder
    is often memory.
    """

    def __init__(self, near: Path | None = None) -> None:
        self._folder = None if near is None else (near if near.is_dir() else near.parent).absolute()
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._in_memory = 0
        self._on_disk = 0

    def another(self) -> "Spool":
        """In the same place, for tensors that will be dropped sooner."""
        return Spool(self._folder)

    def add(
        self, data: NDArray[Any] | Iterable[NDArray[Any]], dtype: ir.DataType, shape: Sequence[int]
    ) -> ir.TensorProtocol:
        """Copy an array, or arrays one after another, whose bytes are in ONNX's raw layout."""
        dims = [int(dim) for dim in shape]
        size = raw_size(dtype, dims)
        pieces = _pieces([data] if isinstance(data, np.ndarray) else data, size)
        start = self._reserve(size)
        if start is None:
            return StoredTensor(Payload.of(b"".join(bytes(piece) for piece in pieces)), dtype, dims)
        offset = start
        for piece in pieces:
            self._write(offset, piece)
            offset += len(piece)
        return StoredTensor(Payload(size, partial(self._read, start, size)), dtype, dims)

    def _reserve(self, size: int) -> int | None:
        """The tensor's offset in the file, or None if it stays in memory."""
        with self._lock:
            if size < SMALL_BYTES or self._in_memory + size <= MEMORY_BYTES:
                self._in_memory += size
                return None
            self._on_disk += size
            return self._on_disk - size

    def _write(self, offset: int, piece: memoryview) -> None:
        with self._lock, blaming(self._folder or tempfile.gettempdir(), "write a temporary file"):
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.seek(offset)
            while piece:
                piece = piece[self._file.write(piece) :]

    def _read(self, offset: int, size: int) -> Bytes:
        parts = []
        with self._lock, blaming(self._folder or tempfile.gettempdir(), "read a temporary file"):
            assert self._file is not None
            self._file.seek(offset)
            # One read returns at most 2 GiB.
            while size and (part := self._file.read(size)):
                parts.append(part)
                size -= len(part)
        return b"".join(parts)


def _pieces(arrays: Iterable[NDArray[Any]], size: int) -> Iterator[memoryview]:
    seen = 0
    for array in arrays:
        seen += array.nbytes
        if seen > size:
            break
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    if seen != size:
        raise ValueError(f"the type and shape need {size} bytes, but the arrays hold {seen}")
