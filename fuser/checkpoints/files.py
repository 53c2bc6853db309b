"""Which files of a repository are needed. Names are relative to its root, with forward slashes."""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fuser.errors import FuserError, InvalidModel
from fuser.fusing.genai.checkpoint import CONFIG, read_json
from fuser.io.folders.listing import is_model

MODULES = "modules.json"
"""sentence-transformers' list of what runs after the model."""
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TEXT = re.compile(r"(?!\.)(.*\.(json|txt|md|jinja|model|spm|tiktoken|codes)|LICENSE|NOTICE)")
_OF_TRAINING = re.compile(r".*\.index(\.\w+)?\.json|trainer_state\.json")
_VARIANT = re.compile(
    r"(?<![a-z0-9])(b?fp?16|fp8|q?u?int\d+|q\d(f16)?|bnb4|quant\w*|o[1-4]|opt|optimized|awq|gptq|rtn"
    r"|cuda|gpu|directml|dml|webgpu|npu|qnn)(?![a-z0-9])",
    re.IGNORECASE,
)
_HOMES = ("", "onnx")
_MOST_MODELS, _MOST_SHOWN = 8, 3


@dataclass(frozen=True)
class Repository:
    label: str
    """As the user named it."""
    names: Collection[str]
    fetch: Callable[[Sequence[str]], Path]
    """Gives the root of a folder that has these files."""

    @property
    def is_checkpoint(self) -> bool:
        return CONFIG in self.names and (_WEIGHTS in self.names or _INDEX in self.names)

    def models(self, part: str = "") -> list[str]:
        """The plain float ones. `part` is the file or the folder that the user chose, if any."""
        found = sorted(x for x in self.names if is_model(x) and f"{x}/".startswith(part and f"{part}/"))
        if part and not found:
            raise FuserError(f"{self.label}: the repository has no .onnx file at {part!r}")
        plain = [x for x in found if not _VARIANT.search(x.removeprefix(part))]
        homes = ([x for x in plain if posixpath.dirname(x) == home] for home in (part, *_HOMES))
        chosen = next(filter(None, homes), plain)
        chosen = [x for x in chosen if _merged(x) == x or _merged(x) not in chosen]
        if 0 < len(chosen) <= _MOST_MODELS:
            return chosen
        if self.is_checkpoint and not part:
            return []
        if len(found) < 2:
            return found
        raise FuserError(
            f"{self.label}: it has {len(found):,} .onnx files to choose from; add the path of a file or a "
            f"folder to its name, such as {', '.join(f'/{x}' for x in found[:_MOST_SHOWN])}"
        )

    def data_of(self, models: Collection[str]) -> list[str]:
        starts = tuple(x for name in models for x in (f"{name}_", f"{name}.", f"{name[: -len('onnx')]}data"))
        return [name for name in self.names if name.startswith(starts) and not _TEXT.fullmatch(name)]

    def companions(self, models: Collection[str] = ()) -> list[str]:
        """Configs, the tokenizer, the processor, the licence, and sentence-transformers' later layers."""
        homes, modules = {"", *map(posixpath.dirname, models)}, set()
        if MODULES in self.names:
            with suppress(ValueError, TypeError, KeyError, RecursionError):
                modules = {x["path"] for x in json.loads((self.fetch([MODULES]) / MODULES).read_bytes())[1:]}
        return [
            name
            for name, (folder, file) in zip(self.names, map(posixpath.split, self.names), strict=True)
            if folder in homes | modules and not _OF_TRAINING.fullmatch(file)
            if _TEXT.fullmatch(file) or (folder and folder in modules and file == _WEIGHTS)
        ]

    def weights(self) -> list[Path]:
        """Fetches them. The order of preference is that of transformers."""
        names = [_WEIGHTS]
        if _WEIGHTS not in self.names:
            shards = read_json(self.fetch([_INDEX]) / _INDEX).get("weight_map")
            names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
        if not names:
            raise InvalidModel(f"{_INDEX} lists no weights")
        for name in (x for x in names if x not in self.names or not x.endswith(".safetensors")):
            raise InvalidModel(f"{_INDEX} lists {name!r}, which is none of its .safetensors files")
        root = self.fetch(names)
        return [root.absolute() / name for name in names]


def _merged(name: str) -> str:
    """optimum's decoder that does the work of this one."""
    return re.sub(r"decoder(_with_past)?_model\.onnx$", "decoder_model_merged.onnx", name)
