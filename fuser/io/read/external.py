"""External data: an input's, which lies inside its folder and nowhere else, and which models read a file."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

import onnx

from fuser.errors import FuserError, InvalidModel
from fuser.formats import DOMAIN
from fuser.io.proto.walks import Placeholders, every_scope, named_tensors
from fuser.io.read.parsing import LFS_POINTER, parse_file
from fuser.storage.tensors import DiskFile, Payload

LIBRARIES = frozenset(f"libonnx_fuser.{suffix}" for suffix in ("so", "dylib", "dll"))
_LONGEST_POINTER = 1024


class DataFiles:
    """The data files that one model reads."""

    def __init__(self, model_path: Path | None) -> None:
        # A model that is a symbolic link has two folders. In the Hugging Face cache its data is a link
        # in the first, to a file in the second.
        self._folders = [] if model_path is None else [model_path.absolute().parent]
        if model_path is not None and model_path.is_symlink():
            self._folders.append(Path(os.path.realpath(model_path)).parent)
        self._files: dict[tuple[str, Path | None], DiskFile] = {}
        self._spans: dict[tuple[Path, int, int], Payload] = {}

    @property
    def paths(self) -> frozenset[Path]:
        return frozenset(file.path for file in self._files.values())

    @property
    def has_folder(self) -> bool:
        return bool(self._folders)

    def payload_of_proto(self, name: str, tensor: onnx.TensorProto, size: int) -> Payload:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if not self._folders:
            raise InvalidModel(
                f"tensor {name!r} has its data in {location!r}, and a ModelProto has no folder; "
                "pass the model's path"
            )
        numbers = {key: entries.get(key) or "0" for key in ("offset", "length")}
        for key, text in numbers.items():
            if not (text.isascii() and text.isdigit() and len(text) < 20):
                raise InvalidModel(f"tensor {name!r} has the external data {key} {text!r}")
        return self.payload(name, location, int(numbers["offset"]), int(numbers["length"]), size)

    def payload(
        self, name: str, location: str, offset: int, length: int, size: int, folder: Path | None = None
    ) -> Payload:
        """`length` is what the model states, or 0; `size` is what the tensor's type and shape need."""
        if length not in (0, size):
            raise InvalidModel(f"tensor {name!r} has {length:,} bytes, but its type and shape need {size:,}")
        if (location, folder) not in self._files:
            self._files[location, folder] = self._open(name, location, folder)
        file = self._files[location, folder]
        if offset < 0 or offset + size > file.size:
            raise InvalidModel(
                f"external data {location!r} is too short: tensor {name!r} ends at byte "
                f"{offset + size:,} of {file.size:,}"
            )
        # Tensors that share their bytes share a payload, so they are written once too.
        return self._spans.setdefault((file.path, offset, size), file.span(offset, size))

    def _open(self, name: str, location: str, folder: Path | None) -> DiskFile:
        what = f"external data {location!r} of tensor {name!r}"
        if not location or "\0" in location:
            raise InvalidModel(f"tensor {name!r} has no valid external data location")
        outside = InvalidModel(f"{what} is outside the model's folder")
        if PureWindowsPath(location).anchor or Path(os.path.normpath(location)).parts[:1] == ("..",):
            raise outside
        folders = self._folders if folder is None else [folder, *_cache_blobs(folder)]
        # Models written on Windows may separate folders with a backslash.
        spellings = dict.fromkeys([location, location.replace("\\", "/")])
        candidates = (base / spelling for base in folders for spelling in spellings)
        try:
            found = next((path for path in candidates if path.exists()), None)
            if found is None:
                raise InvalidModel(f"{what} is missing")
            if not any(found.resolve().is_relative_to(base.resolve()) for base in folders):
                raise outside
            if not stat.S_ISREG(found.stat().st_mode):
                raise InvalidModel(f"{what} is not a regular file")
            file = DiskFile(found)
        except OSError as error:
            raise InvalidModel(f"cannot read {what}: {error.strerror}") from None
        if (
            len(LFS_POINTER) <= file.size <= _LONGEST_POINTER
            and file.read(0, len(LFS_POINTER)) == LFS_POINTER
        ):
            raise InvalidModel(f"{what} is a Git LFS pointer, not the file itself; run `git lfs pull`")
        return file


def _cache_blobs(folder: Path) -> list[Path]:
    """Where the links of a Hugging Face snapshot lead, for a model that no longer knows its own path."""
    return [parent.parent / "blobs" for parent in folder.parents if parent.name == "snapshots"]


def locations(model: Path) -> set[str]:
    """The data files that a model names, and our library if it needs that. Other files name none."""
    try:
        proto = parse_file(model, Placeholders())
    except (InvalidModel, FuserError, OSError):
        return set()
    tensors = (tensor for scope in every_scope(proto) for _, tensor in named_tensors(scope))
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    data = {os.path.normpath(os.fsdecode(entry.value)) for entry in entries if entry.key == "location"}
    return data | LIBRARIES if any(opset.domain == DOMAIN for opset in proto.opset_import) else data


class DataUsers:
    """The models among some files. They are known by their content, as a backup may have any name.

    No data file is taken from under one of them.
    """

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
