"""Tensors whose bytes stay where they are until someone reads them, and the files that hold those bytes."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from fuser.errors import FuserError, blaming, shown
from matchers.graph.constants import tensor_in
from matchers.graph.scopes import all_graphs

Bytes = bytes | memoryview

SMALL_BYTES = 1024
"""Smaller tensors always stay in the model file: runtimes need shapes and axes there to infer shapes."""
HELD_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Payload:
    """Bytes in ONNX's raw layout. `read` keeps nothing, and any thread may call it."""

    size: int
    read: Callable[[], Bytes]
    read_start: Callable[[int], Bytes] | None = None

    def start(self, size: int) -> Bytes:
        """The first bytes, without reading the others if that can be helped."""
        return self.read()[:size] if self.read_start is None else self.read_start(min(size, self.size))

    @classmethod
    def of(cls, data: Bytes) -> "Payload":
        return cls(len(data), lambda: data)


def raw_size(dtype: ir.DataType, dims: Sequence[int]) -> int:
    return (math.prod(dims) * dtype.bitwidth + 7) // 8


class StoredTensor(ir.LazyTensor):
    def __init__(
        self,
        payload: Payload,
        dtype: ir.DataType,
        dims: Sequence[int],
        *,
        name: str | None = None,
        doc_string: str | None = None,
        metadata_props: Mapping[str, str] | None = None,
    ) -> None:
        dims = tuple(dims)

        def decode() -> ir.TensorProtocol:
            raw = np.frombuffer(payload.read(), np.uint8)
            if dtype.bitwidth < 8:
                return ir.PackedTensor(raw, dtype, shape=ir.Shape(dims))
            return ir.Tensor(raw.view(dtype.numpy()).reshape(dims), dtype)

        super().__init__(
            decode,
            dtype,
            ir.Shape(dims, frozen=True),
            name=name,
            doc_string=doc_string,
            metadata_props=dict(metadata_props) if metadata_props else None,
        )
        self.payload = payload

    def tobytes(self) -> bytes:
        return bytes(self.payload.read())


class SparseTensor(ir.LazyTensor):
    """Reads as the dense tensor that it stands for, and is saved sparse, as it came."""

    def __init__(self, proto: onnx.SparseTensorProto, values: NDArray[Any], places: NDArray[Any]) -> None:
        dtype, dims = ir.DataType(proto.values.data_type), tuple(proto.dims)

        def densify() -> ir.TensorProtocol:
            dense = np.zeros(math.prod(dims), values.dtype)
            dense[places] = values
            return ir.Tensor(dense.reshape(dims), dtype)

        super().__init__(densify, dtype, ir.Shape(dims, frozen=True), name=proto.values.name)
        self.proto = proto


def payload_of(tensor: ir.TensorProtocol) -> Payload:
    if isinstance(tensor, StoredTensor):
        return tensor.payload
    return Payload(raw_size(tensor.dtype, tensor.shape.numpy()), tensor.tobytes)


def has_raw_form(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and not isinstance(tensor, SparseTensor)


def attribute_tensors(attr: ir.Attr) -> Sequence[ir.TensorProtocol]:
    if attr.is_ref():
        return ()
    if (tensor := tensor_in(attr)) is not None:
        return (tensor,)
    return attr.as_tensors() if attr.type == ir.AttributeType.TENSORS else ()


def every_tensor(model: ir.Model) -> Iterator[tuple[ir.Node | None, ir.TensorProtocol]]:
    """Each stored tensor, with the node that holds it, or None for an initializer."""
    for graph in all_graphs(model, functions=True):
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield None, value.const_value
        for node in graph:
            for attr in node.attributes.values():
                for tensor in attribute_tensors(attr):
                    yield node, tensor


def stored_bytes(model: ir.Model) -> int:
    """The bytes of all initializers and tensor attributes, as a file holds them. Reads no weight."""
    return sum(stored_size(tensor) for _, tensor in every_tensor(model))


def stored_size(tensor: ir.TensorProtocol) -> int:
    if isinstance(tensor, SparseTensor):
        return len(tensor.proto.values.raw_data) + len(tensor.proto.indices.raw_data)
    if tensor.dtype == ir.DataType.STRING:
        return sum(len(text) for text in tensor.numpy().flat)
    return payload_of(tensor).size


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
