"""Sorts the files of an input folder into models, files to copy, and files to leave behind."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fuser.errors import FuserError, blaming, shown
from fuser.io.read.external import LIBRARIES
from fuser.results.report import Omission

HUB = "hf:"
"""The start of a model's name on the Hugging Face hub."""
# One file for a model, or one for each tensor, under the names that torch's exporter gives them.
_DATA = re.compile(
    r".*\.onnx(_data(_\d+)?|(\.[0-9a-f]+)?\.data)|onnx__\w+_\d+|.+\.(weight|bias)|.*_attr__value",
    re.IGNORECASE | re.DOTALL,
)
# The names under which transformers, diffusers and optimum save a model for another runtime.
_CHECKPOINT = re.compile(
    r"(model.*\.(safetensors|gguf)|(diffusion_)?pytorch_model.*\.(bin|safetensors)|tf_model.*\.h5"
    r"|(diffusion_)?flax_model.*\.msgpack|rust_model\.ot|openvino_\w*model.*\.(bin|xml)"
    r"|consolidated.*\.(pth|safetensors))(\.index(\.\w+)?\.json)?"
)
# Anything may be saved under these names, so in a folder of its own it is another network.
_PLAIN_CHECKPOINTS = frozenset({"model.pt", "model.pth", "model.ckpt"})


@dataclass(frozen=True)
class Listing:
    """Names are relative to `root`, with forward slashes. Symbolic links count as what they lead to."""

    root: Path
    names: tuple[str, ...]
    passed_over: Mapping[str, Omission]
    """What was not even looked into."""
    alias: str | None = None
    """The checkpoint that the user named, if `root` only stands in for it."""

    @classmethod
    def of(cls, root: Path, *, needs_models: bool = True) -> "Listing":
        found = {path.relative_to(root).as_posix(): why for path, why in _walk(root, ())}
        names = tuple(name for name, why in found.items() if why is None)
        listing = cls(root, names, {name: why for name, why in found.items() if why is not None})
        if needs_models and not listing.models:
            raise FuserError(f"{shown(root)}: this folder and its subfolders hold no .onnx file")
        return listing

    @property
    def name(self) -> str:
        return self.alias or str(self.root)

    @property
    def place(self) -> str:
        """It is the same however the input is spelt, and for each revision on the hub."""
        return (
            self.name.partition("@")[0] if (self.alias or "").startswith(HUB) else os.path.realpath(self.name)
        )

    @property
    def models(self) -> list[str]:
        return [name for name in self.names if is_model(name)]

    def companions(self, data_files: Collection[Path]) -> tuple[list[str], dict[str, Omission]]:
        """The files to copy, and those that are left out. `data_files`, which models read, are neither."""
        copied: list[str] = []
        left_out: dict[str, Omission] = {}
        modules, beside = self._modules(), {f"{name[: -len('.onnx')]}.data" for name in self.models}
        above = {folder for name in self.models for folder in PurePosixPath(name).parents}
        for name in (*self.names, *self.passed_over):
            path = PurePosixPath(name)
            if Path(os.path.realpath(self.root / name)) in data_files:
                continue
            if name in self.passed_over:
                left_out[name] = self.passed_over[name]
            elif is_our_library(name):
                left_out[name] = "library"
            elif _DATA.fullmatch(path.name) or name in beside:
                left_out[name] = "stale-data"
            elif (_CHECKPOINT.fullmatch(path.name) and modules.isdisjoint(path.parents)) or (
                path.name in _PLAIN_CHECKPOINTS and path.parent in above
            ):
                left_out[name] = "checkpoint"
            elif not (self.root / name).is_file():
                raise FuserError(f"{shown(self.root / name)}: this is a broken link, or not a regular file")
            elif not is_model(name):
                copied.append(name)
        return copied, left_out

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
    return re.split(r"[/\\]", name)[-1] in LIBRARIES


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[tuple[Path, Omission | None]]:
    """Enters nothing hidden, such as `.git`, and no link back to a folder on the way here."""
    with blaming(folder, "read it"):
        real = Path(os.path.realpath(folder))
        if any(each.is_relative_to(real) for each in above):
            yield folder, "link"
            return
        paths = sorted(folder.iterdir())
        folders = {path for path in paths if not path.name.startswith(".") and path.is_dir()}
    for path in paths:
        if path in folders:
            yield from _walk(path, (*above, real))
        else:
            yield path, "hidden" if path.name.startswith(".") else None
