"""Finds a profile by name or path, and reads and writes its TOML."""

import codecs
import json
import os
import re
import tomllib
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import tomli_w
from msgspec import inspect

from fuser.errors import FuserError, did_you_mean
from fuser.targets.profile import Profile
from fuser.targets.schema import FORMAT, OperatorSupport, ProfileFile

T = TypeVar("T")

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


def shipped() -> list[Profile]:
    return [_shipped(name) for name in SHIPPED]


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
    data = _in_full(data, inspect.type_info(ProfileFile))
    # msgspec's path to a fault would leave out the operator's name.
    for name, table in data["operators"].items() if isinstance(data.get("operators"), dict) else ():
        _converted(table, OperatorSupport, where, f"operators.{name}")
    file = _converted(data, ProfileFile, where)
    fallback, untiled = file.fallback_name, [name for name in SHIPPED if name != "fuser"]
    if fallback not in (None, *untiled):
        raise FuserError(f"{where}: fallback has {_shown(fallback)}; expected one of {', '.join(untiled)}")
    return Profile(**msgspec.structs.asdict(file), fallback=_shipped(fallback) if fallback else None)


def to_toml(profile: Profile) -> str:
    """Text that `load_profile` reads back to an equal profile."""
    file = ProfileFile(**{key: getattr(profile, key) for key in ProfileFile.__struct_fields__})
    return tomli_w.dumps(msgspec.to_builtins(file))


def _converted(data: object, kind: type[T], where: str, section: str = "") -> T:
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        fault, _, path = str(error).partition(" - at `$")
        key = (section + path.removesuffix("`")).removeprefix(".")
        message = ": ".join(filter(None, [where, key, fault]))
        raise FuserError(" ".join(message.splitlines())) from None


def _in_full(value: Any, kind: inspect.Type | None) -> Any:
    """Undoes what the format leaves free: one value for a list of one, repeats in a list, spaces in text."""
    match value, kind:
        case _, inspect.UnionType(types=(given, _)):
            return _in_full(value, given)
        case dict(), inspect.StructType(fields=fields):
            kinds = {field.encode_name: field.type for field in fields}
            return {key: _in_full(item, kinds.get(key)) for key, item in value.items()}
        case dict(), inspect.DictType(value_type=each):
            return {key: _in_full(item, each) for key, item in value.items()}
        case _, inspect.VarTupleType(item_type=inspect.StructType() as rule):
            return [_in_full(item, rule) for item in value] if isinstance(value, list) else value
        case list(), inspect.VarTupleType():
            return list({repr(item): item for item in value}.values())
        case _, inspect.VarTupleType():
            return [value]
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
