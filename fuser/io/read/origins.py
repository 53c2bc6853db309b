"""The file of each ModelProto that we hand out with external data, as a ModelProto cannot name one."""

import hashlib
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from fuser.storage.disk import DiskFile

# A ModelProto takes no weak reference, so it is known again by its address and its content.
_FILES: dict[int, tuple[bytes, DiskFile]] = {}


def remember(model: onnx.ModelProto, file: DiskFile) -> None:
    _FILES[id(model)] = _digest(model), file


def file_of(model: object) -> Path | None:
    """Only while both are unchanged: a later run may give the data file's name to other weights."""
    if not isinstance(model, onnx.ModelProto) or id(model) not in _FILES:
        return None
    digest, file = _FILES[id(model)]
    if not file.is_unchanged():
        return None
    try:
        return file.path if digest == _digest(model) else None
    except (ValueError, EncodeError):  # its data has been loaded into it, and is over 2 GB
        return None


def _digest(model: onnx.ModelProto) -> bytes:
    return hashlib.sha256(model.SerializeToString(deterministic=True)).digest()
