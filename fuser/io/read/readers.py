"""Which data files the models on a disk read, so that none is taken from under one."""

import os
from collections.abc import Iterable
from pathlib import Path

from fuser.errors import FuserError
from fuser.formats import DOMAIN
from fuser.io.proto.walks import Tickets, every_scope, named_tensors
from fuser.io.read.skeletons import skeleton_of_file
from fuser.storage.faults import InvalidModel

LIBRARIES = frozenset(f"libonnx_fuser.{suffix}" for suffix in ("so", "dylib", "dll"))


def locations(model: Path) -> set[str]:
    """The data files that a model names, and our library if it needs that. Other files name none."""
    try:
        skeleton = skeleton_of_file(model, Tickets())
    except (InvalidModel, FuserError, OSError):
        return set()
    tensors = (tensor for scope in every_scope(skeleton) for _, tensor in named_tensors(scope))
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    data = {os.path.normpath(os.fsdecode(entry.value)) for entry in entries if entry.key == "location"}
    return data | LIBRARIES if any(opset.domain == DOMAIN for opset in skeleton.opset_import) else data


class Readers:
    """The models among some files. They are known by their content, as a backup may have any name."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._models = {
            _key(file.parent / location): file
            for file in filter(_starts_as_model, files)
            for location in locations(file)
            if "\0" not in location
        }

    def of(self, data: Path) -> Path | None:
        """A model that reads the file."""
        return self._models.get(_key(data))


def _starts_as_model(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(1) == b"\x08" or path.suffix.lower() == ".onnx"
    except OSError:
        return False


def _key(path: Path) -> str:
    """On Windows and macOS, names that differ in case are one file."""
    return os.path.realpath(path).casefold()
