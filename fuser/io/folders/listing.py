"""Sorts the files of an input folder into models, files to copy, and files to leave behind."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fuser.errors import FuserError
from fuser.storage.faults import blaming, shown

# One file for a model, or one for each tensor, under the names that torch's exporter gives them.
_DATA = re.compile(
    r".*\.onnx(_data(_\d+)?|(\.[0-9a-f]+)?\.data)|onnx__\w+_\d+|.+\.(weight|bias)|.*_attr__value",
    re.IGNORECASE | re.DOTALL,
)
_OUR_LIBRARY = re.compile(r"libonnx_fuser\.(so|dylib|dll)")
_CHECKPOINT = re.compile(
    r".*\.(safetensors|gguf|pt|pth|ckpt|h5|msgpack|ot|ort|tflite|mlmodel)(\.index\.json)?"
    r"|(pytorch|openvino)_\w*model.*\.(bin|xml)(\.index\.json)?"
)


@dataclass(frozen=True)
class Listing:
    """Names are relative to `root`, with forward slashes. Symbolic links count as what they lead to."""

    root: Path
    names: tuple[str, ...]

    @classmethod
    def of(cls, root: Path) -> "Listing":
        listing = cls(root, tuple(path.relative_to(root).as_posix() for path in _walk(root, ())))
        if not listing.models:
            raise FuserError(f"{shown(root)}: this folder and its subfolders hold no .onnx file")
        return listing

    @property
    def models(self) -> list[str]:
        return [name for name in self.names if is_model(name)]

    def companions(self, data_files: Collection[Path]) -> tuple[list[str], list[str]]:
        """The files to copy, and the weights that no model reads. `data_files` are those that one does."""
        copied: list[str] = []
        unread: list[str] = []
        modules, beside = self._modules(), {f"{name[: -len('.onnx')]}.data" for name in self.models}
        for name in self.names:
            path = PurePosixPath(name)
            if is_model(name) or is_our_library(name) or (self.root / name).resolve() in data_files:
                continue
            is_data = _DATA.fullmatch(path.name) or name in beside
            if is_data or (_CHECKPOINT.fullmatch(path.name) and path.parent not in modules):
                unread.append(name)
            elif (self.root / name).is_file():
                copied.append(name)
            else:
                raise FuserError(f"{shown(self.root / name)}: this is a broken link, or not a regular file")
        return copied, unread

    def _modules(self) -> set[PurePosixPath]:
        """The folders of the layers that sentence-transformers runs after the model, from checkpoints."""
        found = set()
        for path in map(PurePosixPath, self.names):
            if path.name == "modules.json":
                with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
                    modules = json.loads((self.root / path).read_bytes())
                    found |= {path.parent / module["path"] for module in modules[1:]}
        return found


def is_model(name: str) -> bool:
    return name.lower().endswith(".onnx")


def is_our_library(name: str) -> bool:
    return bool(_OUR_LIBRARY.fullmatch(re.split(r"[/\\]", name)[-1]))


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Passes over what is hidden, such as `.git`, and over a link back to a folder on the way here."""
    with blaming(folder, "read it"):
        real = Path(os.path.realpath(folder))
        if any(each.is_relative_to(real) for each in above):
            return
        entries = [
            (path, path.is_dir()) for path in sorted(folder.iterdir()) if not path.name.startswith(".")
        ]
    for path, is_folder in entries:
        yield from _walk(path, (*above, real)) if is_folder else [path]
