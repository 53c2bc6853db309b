"""Finds a profile by name or path, and reads it."""

import codecs
import os
import re
import tomllib
from functools import cache
from importlib import resources
from pathlib import Path

from fuser.errors import FuserError
from fuser.targets.profile import Profile
from fuser.targets.schema import parse_profile
from fuser.targets.toml_tables import Table, shown, suggestion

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
                f"unknown target {shown(name_or_path)}: give one of {', '.join(SHIPPED)},"
                f" or the path of a profile{suggestion(name_or_path, SHIPPED)}"
            )
    path = Path(name_or_path)
    return profile_from_text(_read(path), f"profile {path}")


def shipped() -> list[Profile]:
    return [_shipped(name) for name in SHIPPED]


def profile_from_text(text: str, where: str) -> Profile:
    lines = re.split(r"\r\n?|\n", text)
    try:
        top = Table(tomllib.loads("\n".join(lines)), where)
    except (ValueError, RecursionError) as error:
        # Quoted with escapes, the line shows what cannot be seen, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        quoted = f": {shown(lines[int(place[1]) - 1])}" if place else ""
        raise FuserError(f"{where} is not valid TOML: {error}{quoted}") from None

    def load_fallback(name: str) -> Profile:
        untiled = [other for other in SHIPPED if other != "fuser"]
        if name not in untiled:
            top.fail(f"fallback has {shown(name)}; expected one of {', '.join(untiled)}")
        return _shipped(name)

    return parse_profile(top, load_fallback)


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
