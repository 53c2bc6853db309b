"""The bytes of a model file and of its data file, one tensor at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx
import onnx_ir as ir

from fuser.io.proto import wire
from fuser.io.proto.serializing import inline, to_proto
from fuser.io.proto.walks import Placeholders
from fuser.storage.tensors import SMALL_BYTES, Bytes, Payload, every_tensor, has_raw_form, payload_of

Piece = bytes | Payload

# By the least size that gets it: Windows maps at multiples of 64 KiB, others at pages, and kernels load
# whole cache lines.
_ALIGNMENTS = ((1 << 20, 1 << 16), (1 << 12, 1 << 12), (0, 64))
# Past this size a vector of integers is packed codes, and no list of sizes.
_LARGEST_LIST_BYTES = 1 << 20


def size_of(pieces: Iterable[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.size for piece in pieces)


def stream(pieces: Iterable[Piece]) -> Iterator[Bytes]:
    return (piece if isinstance(piece, bytes) else piece.read() for piece in pieces)


def single_file(model: ir.Model) -> list[Piece]:
    """The bytes that protobuf would write, with the large tensors left unread."""
    payloads: Placeholders[Payload] = Placeholders()

    def place(tensor: ir.TensorProtocol, proto: onnx.TensorProto) -> None:
        payload = payload_of(tensor)
        proto.raw_data = payloads.add(payload) if payload.size >= SMALL_BYTES else tensor.tobytes()

    stripped = to_proto(model, place).SerializeToString()
    return _fill(stripped, onnx.ModelProto.DESCRIPTOR, payloads)


def _fill(message: bytes, descriptor: Any, payloads: Placeholders[Payload]) -> list[Piece]:
    """Exchange the placeholders in a message for their payloads, and correct the lengths around them."""
    pieces: list[Piece] = []
    done = 0
    for field in wire.fields(lambda offset, size: message[offset : offset + size], 0, len(message)):
        body = message[field.body : field.end]
        if not payloads.appears_in(body):
            continue
        payload = payloads.get(body)
        inner = descriptor.fields_by_number[field.number].message_type
        filled: list[Piece] = [payload] if payload else _fill(body, inner, payloads)
        pieces += [message[done : field.start], wire.header(field.number, size_of(filled)), *filled]
        done = field.end
    return [*pieces, message[done:]]


def _is_list_of_sizes(tensor: ir.TensorProtocol) -> bool:
    """Shape inference may need it, as it does a Split's sizes, and it cannot read external data."""
    return len(tensor.shape) <= 1 and tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32)


class DataLayout:
    """Where each large initializer and Constant lies in the data file."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._spans: dict[int, tuple[int, int]] = {}
        self.pieces: list[Piece] = []
        offsets: dict[Payload, int] = {}
        end = 0
        for node, tensor in every_tensor(model):
            # Runtimes look for external data in no other attribute.
            movable = node is None or (node.domain, node.op_type) == ("", "Constant")
            if not movable or not has_raw_form(tensor) or id(tensor) in self._spans:
                continue
            payload = payload_of(tensor)
            if payload.size < (_LARGEST_LIST_BYTES if _is_list_of_sizes(tensor) else SMALL_BYTES):
                continue
            if payload not in offsets:
                padding = -end % next(step for least, step in _ALIGNMENTS if payload.size >= least)
                self.pieces += [bytes(padding), payload]
                offsets[payload] = end + padding
                end += padding + payload.size
            self._spans[id(tensor)] = offsets[payload], payload.size

    def model_file(self, location: str) -> list[Piece]:
        def place(tensor: ir.TensorProtocol, proto: onnx.TensorProto) -> None:
            if id(tensor) not in self._spans:
                inline(tensor, proto)
                return
            offset, length = self._spans[id(tensor)]
            proto.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", location), ("offset", offset), ("length", length)):
                proto.external_data.add(key=key, value=str(value))

        return [to_proto(self._model, place).SerializeToString()]
