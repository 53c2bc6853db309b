"""Saves a model and its data as one step.

No file that a model uses is ever written to. The data goes in under a name that is free, and renaming
the model file is the only commit. Only then is the replaced model's data removed.
"""

import filecmp
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from fuser.errors import InvalidModel, blaming
from fuser.io.proto import wire
from fuser.io.proto.serializing import inline, to_proto
from fuser.io.proto.walks import Placeholders
from fuser.io.read.external import DataUsers, locations
from fuser.io.source import Source
from fuser.io.write import atomic
from fuser.io.write.atomic import locked
from fuser.storage.tensors import (
    SMALL_BYTES,
    Bytes,
    DiskFile,
    Payload,
    every_tensor,
    has_raw_form,
    payload_of,
    stored_bytes,
)

LARGEST_FILE = 2_000_000_000
"""A larger model gets a data file. Protobuf's own limit is a little higher."""
_DIGEST_CHARS = 12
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


def save(
    model: ir.Model,
    output: Path,
    *,
    source: Source,
    external_data: bool = False,
    data_suffix: str = ".data",
    check: Callable[[Path], None] | None = None,
) -> None:
    """`check` gets a complete copy before the commit. If it raises, nothing is left."""
    atomic.check_output(output)
    with blaming(output, "write it"):
        entry = output.parent.resolve() / output.name
        # Once the input itself is replaced, nothing needs its data. A link's target is not replaced.
        needed = frozenset() if source.real_path == entry else source.data_files
        if _among(entry, source.data_files):
            raise InvalidModel("cannot write it: the input's weights are in this file")
        if entry.suffix.lower() != ".onnx" and entry.exists() and (reader := _reader(entry)):
            raise InvalidModel(f"cannot write it: the weights of {reader.name!r} are in this file")
        with atomic.staging(entry) as stage:
            staged = stage / entry.name
            data = _stage(model, staged, entry, needed, external_data or source.external, data_suffix)
            if check is not None:
                check(staged)
            # Runs take turns here, or one could replace or remove the data that another has just committed.
            with locked(entry.parent, atomic.SECONDS_TO_LOCK):
                old_data = _own_data(entry)
                _commit(staged, data, entry)
                for path in old_data:
                    if (data is None or path.name != data.name) and not _among(path, needed):
                        with suppress(OSError):
                            if not path.is_symlink() and not _reader(path):
                                path.unlink()
                source.saved[output] = DiskFile(entry, hold_if_small=True)


def _among(path: Path, files: frozenset[Path]) -> bool:
    """On Windows and macOS, names that differ in case are one file."""
    real = Path(os.path.realpath(path))
    alike = (file for file in files if str(file).casefold() == str(real).casefold())
    return any(file == real or (file.exists() and real.exists() and file.samefile(real)) for file in alike)


def _stage(
    model: ir.Model, staged: Path, output: Path, needed: frozenset[Path], external: bool, suffix: str
) -> Path | None:
    """Write the model under its final names. Returns its data file, if it has one."""
    pieces: list[Piece] = []
    data = None
    if not external and stored_bytes(model) <= LARGEST_FILE:
        pieces = single_file(model)
    if not pieces or size_of(pieces) > LARGEST_FILE:
        layout = DataLayout(model)
        if layout.pieces:
            data = _stage_data(layout, staged, output, needed, suffix)
        pieces = layout.model_file(data.name if data else "")
        if size_of(pieces) > onnx.checker.MAXIMUM_PROTOBUF:
            raise InvalidModel("cannot write it: the graph is over 2 GiB without its weights")
    atomic.write_synced(staged, stream(pieces))
    return data


def _stage_data(layout: DataLayout, staged: Path, output: Path, needed: frozenset[Path], suffix: str) -> Path:
    data = staged.with_name(output.name + suffix)
    if data.name != os.fsencode(data.name).decode(errors="replace"):
        raise InvalidModel("cannot write it: a model can only name a data file whose name is UTF-8")
    atomic.write_synced(data, stream(layout.pieces))
    plain = output.with_name(data.name)
    if not os.path.lexists(plain) or (not _among(plain, needed) and _same_bytes(plain, data)):
        return data
    digest = atomic.digest(data)
    for start in range(0, len(digest) - _DIGEST_CHARS, _DIGEST_CHARS):
        named = output.with_name(f"{output.name}.{digest[start : start + _DIGEST_CHARS]}.data")
        if not os.path.lexists(named) or (not _among(named, needed) and _same_bytes(named, data)):
            atomic.move(data, data.with_name(named.name))
            return data.with_name(named.name)
    raise InvalidModel("cannot write it: every name for its data file is in use")


def _same_bytes(old: Path, new: Path) -> bool:
    """Then the old file's name serves again, so a repeated run writes the same model."""
    return not old.is_symlink() and filecmp.cmp(old, new, shallow=False)


def _commit(staged: Path, data: Path | None, output: Path) -> None:
    created = None
    try:
        if data is not None:
            final = output.with_name(data.name)
            if not os.path.lexists(final):
                created = final
            elif not _same_bytes(final, data):
                raise InvalidModel(f"cannot write it: another program has just written {final.name!r}")
            atomic.copy_mode(output, data)
            if created:
                atomic.move(data, final, replace=False)
            else:
                with suppress(PermissionError):  # Windows keeps a file that a session maps; it will do
                    data.replace(final)
            atomic.sync_folder(output.parent)
        atomic.commit(staged, output)
    finally:
        # The disk is asked, because Ctrl-C can land between the rename and any flag.
        if created is not None and data is not None and staged.exists() and not data.exists():
            created.unlink(missing_ok=True)


def _own_data(output: Path) -> list[Path]:
    """The data files of the model about to be replaced, if they have the names that we give."""
    ours = re.compile(rf"{re.escape(output.name)}(\.[0-9a-f]{{{_DIGEST_CHARS}}})?\.data")
    if output.is_symlink():
        return []
    return [output.with_name(name) for name in locations(output) if ours.fullmatch(name)]


def _reader(data: Path) -> Path | None:
    """A model beside the file that reads it, such as a backup of the one that is replaced."""
    return DataUsers(data.parent.iterdir()).of(data)
