"""Gives a private ModelProto in which a placeholder stands for the bytes of each large tensor.

Of a file that is no model, it says what it is instead.
"""

import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from fuser.errors import InvalidModel
from fuser.io.proto import wire
from fuser.io.proto.walks import Placeholders
from fuser.storage.tensors import SMALL_BYTES, DiskFile, Payload

# The fields through which a model reaches its tensors.
_HOLDERS = {
    "ModelProto": ("graph", "functions"),
    "FunctionProto": ("node",),
    "GraphProto": ("node", "initializer"),
    "NodeProto": ("attribute",),
    "AttributeProto": ("t", "tensors", "g", "graphs"),
    "TensorProto": (),
}
_BLOCK = 1 << 16
_DEEPEST = 100
"""Protobuf's own limit on nested messages."""
_TOO_DEEP = "its subgraphs are nested deeper than protobuf can read, which is about 30 levels"

LFS_POINTER = b"version https://git-lfs"
_EXPORT = "not an ONNX model; export the model to ONNX first"
_KINDS = (
    (LFS_POINTER, "this is a Git LFS pointer, not the file itself; run `git lfs pull`"),
    (rb"GGUF", f"this is a GGUF file, {_EXPORT}"),
    (rb"....ORTM", "this is an .ort file, not an ONNX model; use the .onnx file that it was made from"),
    (rb"....TFL3", f"this is a TensorFlow Lite file, {_EXPORT}"),
    (
        rb"....\0\0\0\0\{\s*[\"}]",
        "this is a safetensors file; give `fuse` the folder that holds it and its config.json",
    ),
    (rb"PK\x03\x04", f"this is a PyTorch checkpoint or another zip archive, {_EXPORT}"),
    (rb"\x80[\x02-\x05]", f"this is a PyTorch checkpoint or another pickle, {_EXPORT}"),
    (rb"\x89HDF", f"this is an HDF5 file, {_EXPORT}"),
    (rb"\x1f\x8b", "this is a gzip archive, not an ONNX model; unpack it first"),
    (rb"\s*<(?i:!doctype html|html)", "this is a web page, not an ONNX model; download the file itself"),
    (rb"\s*(\{\s*\"|ir_version:|<\s*ir_version)", "this is text, not a binary ONNX model"),
)

_HEAD_BYTES = 64


def parse_file(path: Path, payloads: Placeholders[Payload]) -> onnx.ModelProto:
    file = _open_model(path)
    head = file.read(0, min(_HEAD_BYTES, file.size))
    # Every writer starts with the IR version, field 1.
    starts_as_onnx = head.startswith(b"\x08")
    try:
        stripped = _Stripper(file, payloads).message(onnx.ModelProto.DESCRIPTOR, 0, file.size, 0)
        model: onnx.ModelProto = onnx.ModelProto.FromString(stripped)
    except (wire.Malformed, DecodeError) as error:
        cause = "this is not an ONNX model"
        if starts_as_onnx and isinstance(error, wire.Overrun):
            cause = f"the model is truncated or damaged: a field runs past its end ({file.size:,} bytes)"
        elif isinstance(error, DecodeError) and _is_too_deep(stripped):
            cause = _TOO_DEEP
        elif starts_as_onnx:
            cause = "it cannot be parsed: it is damaged, or not an ONNX model"
        raise InvalidModel(_other_format(head) or cause) from None
    if not model.HasField("graph"):
        cause = "it holds no graph: it is truncated, or not an ONNX model"
        raise InvalidModel(_other_format(head) or cause)
    return model


def _open_model(path: Path) -> DiskFile:
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        broken = "it is a symbolic link to a file that is missing"
        raise InvalidModel(broken if path.is_symlink() else "no such file") from None
    if stat.S_ISDIR(status.st_mode):
        inside = min(path.glob("*.onnx"), default=None)
        example = f", such as {inside.name!r}" if inside else ""
        raise InvalidModel(f"this is a folder; name a model file{example}")
    if not stat.S_ISREG(status.st_mode):
        raise InvalidModel("this is not a regular file")
    if status.st_size == 0:
        raise InvalidModel("the file is empty")
    return DiskFile(path, hold_if_small=True)


class _Stripper:
    """Copies a serialized model without reading its large tensors."""

    def __init__(self, file: DiskFile, payloads: Placeholders[Payload]) -> None:
        self._file = file
        self._payloads = payloads
        self._block = b""
        self._block_start = 0

    def message(self, descriptor: Any, start: int, end: int, depth: int) -> bytes:
        if depth > _DEEPEST:
            raise InvalidModel(_TOO_DEEP)
        parts = []
        for field in wire.fields(self._read, start, end):
            size = field.end - field.body
            large = field.kind == wire.DELIMITED and size >= SMALL_BYTES
            known = descriptor.fields_by_number.get(field.number) if large else None
            if known is not None and known.name == "raw_data":
                body = self._payloads.add(self._file.span(field.body, size))
            elif known is not None and known.name in _HOLDERS[descriptor.name]:
                body = self.message(known.message_type, field.body, field.end, depth + 1)
            else:
                parts.append(self._read(field.start, field.end - field.start))
                continue
            parts += [wire.header(field.number, len(body)), body]
        return b"".join(parts)

    def _read(self, offset: int, size: int) -> bytes:
        if size > _BLOCK:
            return self._file.read(offset, size)
        if not 0 <= offset - self._block_start <= len(self._block) - size:
            self._block_start = offset
            self._block = self._file.read(offset, min(_BLOCK, self._file.size - offset))
        start = offset - self._block_start
        return self._block[start : start + size]


def copy_proto(model: onnx.ModelProto, payloads: Placeholders[Payload]) -> onnx.ModelProto:
    """Copies field by field: a model in memory may be past the 2 GiB that can be serialized."""
    if not model.HasField("graph"):
        raise InvalidModel("it holds no graph")
    copy = onnx.ModelProto()
    _copy(model, copy, payloads, 0)
    return copy


def _copy(old: Any, new: Any, payloads: Placeholders[Payload], depth: int) -> None:
    if depth > _DEEPEST:
        raise InvalidModel(_TOO_DEEP)
    if isinstance(old, onnx.NodeProto) and not any(a.HasField("t") or a.HasField("g") for a in old.attribute):
        new.CopyFrom(old)
        return
    refuse_unknown_fields(old)
    new.SetInParent()
    for field, value in old.ListFields():
        if field.name == "raw_data" and len(value) >= SMALL_BYTES:
            new.raw_data = payloads.add(Payload(len(value), lambda: old.raw_data))
        elif field.name in _HOLDERS[old.DESCRIPTOR.name]:
            if hasattr(value, "add"):
                for item in value:
                    _copy(item, getattr(new, field.name).add(), payloads, depth + 1)
            else:
                _copy(value, getattr(new, field.name), payloads, depth + 1)
        elif hasattr(value, "MergeFrom"):
            getattr(new, field.name).MergeFrom(value)
        else:
            refuse_bad_text(old, field, value)
            setattr(new, field.name, value)


def refuse_unknown_fields(message: Any) -> None:
    for unknown in UnknownFieldSet(message):
        raise InvalidModel(
            f"field {unknown.field_number} of a {message.DESCRIPTOR.name} is unknown to onnx "
            f"{onnx.__version__} and would be lost: the model is damaged, or needs a newer onnx"
        )


def refuse_bad_text(message: Any, field: Any, value: Any) -> None:
    """Protobuf hands out a string that is not UTF-8 as bytes, and does not take it back."""
    if field.type == field.TYPE_STRING and not isinstance(value, str):
        for text in [value] if isinstance(value, bytes) else value:
            if isinstance(text, bytes):
                where = f"the {field.name} of a {message.DESCRIPTOR.name}"
                raise InvalidModel(f"the model is damaged: {where} is not UTF-8 ({text[:40]!r})")


def _other_format(head: bytes) -> str | None:
    return next((cause for magic, cause in _KINDS if re.match(magic, head, re.DOTALL)), None)


def _is_too_deep(model: bytes) -> bool:
    """Protobuf gives the same error for this as for damage."""
    pending = [(onnx.ModelProto.DESCRIPTOR, 0, len(model), 0)]
    with suppress(wire.Malformed):
        while pending:
            descriptor, start, end, depth = pending.pop()
            if depth > _DEEPEST:
                return True
            for field in wire.fields(lambda offset, size: model[offset : offset + size], start, end):
                known = descriptor.fields_by_number.get(field.number)
                if field.kind == wire.DELIMITED and known is not None and known.message_type is not None:
                    pending.append((known.message_type, field.body, field.end, depth + 1))
    return False
