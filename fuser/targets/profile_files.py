"""Finds a profile by name or path, and reads and writes its TOML."""

import codecs
import json
import os
import re
import tomllib
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
from msgspec import inspect

from fuser.errors import FuserError, did_you_mean
from fuser.targets.profile import Profile
from fuser.targets.schema import FORMAT, ProfileFile

SHIPPED = ("onnxruntime", "fuser", "cuda", "webgpu", "directml", "migraphx", "openvino")
_MAX_BYTES = 1 << 20


def load_profile(name_or_path: str | os.PathLike[str]) -> Profile:
    """A shipped target, or the profile in a file. A shipped name wins over a file of that name."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise FuserError(f"a target is a name or the path of a profile, not {type(name_or_path).__name__}")
    if isinstance(name_or_path, str):
        if name_or_path in SHIPPED:
            return _shipped(name_or_path)
        if not any(mark in name_or_path for mark in "./\\") and not os.path.isfile(name_or_path):  # noqa: PTH113
            raise FuserError(
                f"unknown target {_shown(name_or_path)}: give one of {', '.join(SHIPPED)},"
                f" or the path of a profile{did_you_mean(name_or_path, SHIPPED)}"
            )
    path = Path(name_or_path)
    return profile_from_text(_read(path), f"profile {path}")


def profile_from_text(text: str, where: str) -> Profile:
    lines = re.split(r"\r\n?|\n", text)
    try:
        data = tomllib.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        # Quoted with escapes, the line shows what cannot be seen, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        quoted = f": {_shown(lines[int(place[1]) - 1])}" if place else ""
        raise FuserError(f"{where} is not valid TOML: {error}{quoted}") from None
    # The format comes first: a later one may have keys that this one does not know.
    if type(found := data.get("format")) is int and found != FORMAT:
        raise FuserError(
            f"{where} is a format {found} profile, and this onnx-fuser reads format {FORMAT}; upgrade it"
        )
    try:
        file = _parsed(data, inspect.type_info(ProfileFile), "")
    except ValueError as error:
        raise FuserError(f"{where}: {' '.join(str(error).lstrip('.: ').splitlines())}") from None
    fallback, untiled = file.fallback_name, [name for name in SHIPPED if name != "fuser"]
    if fallback not in (None, *untiled):
        raise FuserError(f"{where}: fallback has {_shown(fallback)}; expected one of {', '.join(untiled)}")
    return Profile(**msgspec.structs.asdict(file), fallback=_shipped(fallback) if fallback else None)


def to_toml(profile: Profile) -> str:
    """Text that `load_profile` reads back to an equal profile."""
    file = ProfileFile(**{key: getattr(profile, key) for key in ProfileFile.__struct_fields__})
    return tomli_w.dumps(msgspec.to_builtins(file))


def _parsed(value: Any, kind: inspect.Type, key: str) -> Any:
    """Undoes what the format leaves free: one value for a list of one, repeats in a list, spaces in text.

    Each section is checked on its own, since msgspec would name neither an operator nor the choices.
    """
    match value, kind:
        case _, inspect.UnionType(types=(given, _)):
            return _parsed(value, given, key)
        case _, inspect.StructType(cls=section, fields=fields):
            kinds = {field.encode_name: field.type for field in fields}
            for name, item in value.items() if isinstance(value, dict) else ():
                if name not in kinds:
                    raise ValueError(f"{key}: unknown key {_shown(name)}{did_you_mean(name, kinds)}")
                value[name] = _parsed(item, kinds[name], f"{key}.{name}")
            try:
                return msgspec.convert(value, section)
            except msgspec.ValidationError as error:
                fault, _, path = str(error).partition(" - at `$")
                raise ValueError(f"{key}{path.removesuffix('`')}: {fault}") from None
        case dict(), inspect.DictType(value_type=each):
            return {name: _parsed(item, each, f"{key}.{name}") for name, item in value.items()}
        case list(), inspect.VarTupleType(item_type=inspect.StructType() as rule):
            return [_parsed(item, rule, f"{key}[{place}]") for place, item in enumerate(value)]
        case _, inspect.VarTupleType(item_type=each) if not isinstance(each, inspect.StructType):
            items = value if isinstance(value, list) else [value]
            return list({repr(item): _parsed(item, each, key) for item in items}.values())
        case str() | int(), inspect.LiteralType(values=choices) if value not in choices:
            listed, hint = ", ".join(map(_shown, choices)), did_you_mean(str(value), map(str, choices))
            raise ValueError(f"{key} has {_shown(value)}; expected one of {listed}{hint}")
        case str(), inspect.StrType():
            return " ".join(value.split())
    return value


def _shown(text: object) -> str:
    """In quotes and with escapes, on one short line."""
    quoted = json.dumps(text)
    return quoted if len(quoted) <= 60 else quoted[:57] + "..."


@cache
def _shipped(name: str) -> Profile:
    text = (resources.files("fuser.targets") / "profiles" / f"{name}.toml").read_text("utf-8")
    return profile_from_text(text, f"profile {name}")


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise FuserError(f"cannot read profile {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > _MAX_BYTES:
        raise FuserError(f"{path} is over 1 MB, so it is not a profile")
    # Windows PowerShell's `>` writes UTF-16, and Notepad may add a byte-order mark.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FuserError(f"profile {path} is not UTF-8 text at line {line}; save it as UTF-8") from None
