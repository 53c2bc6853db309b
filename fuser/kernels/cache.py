"""The file in which `onnx-fuser tune` keeps what it measured: one section per device.

    {"version": 1, "devices": {"<device>": {...}}}

The cache only ever changes speed, so a damaged one is ignored with a warning.
"""

import json
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fuser.errors import FuserError

VERSION = 1

T = TypeVar("T")


def folder() -> Path:
    """Ours, in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    return Path(home, "onnx-fuser")


def path() -> Path:
    """ONNX_FUSER_TUNING, or tuning.json in the user's cache folder."""
    return Path(os.environ.get("ONNX_FUSER_TUNING") or folder() / "tuning.json")


def load(device: str, parse: Callable[[Any], T]) -> T | None:
    """The parsed section of `device`, or None. `parse` raises ValueError, TypeError or KeyError on damage."""
    try:
        devices = _read()
        return parse(devices[device]) if device in devices else None
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        warnings.warn(
            f"ignoring the tuning cache {path()} ({cause}); `onnx-fuser tune` rewrites it", stacklevel=2
        )
        return None


def store(device: str, section: Any) -> None:
    """Replace the section of `device` atomically, and keep the others."""
    try:
        devices = _read()
    except (OSError, ValueError, RecursionError):
        devices = {}
    text = json.dumps({"version": VERSION, "devices": {**devices, device: section}}, indent=2) + "\n"
    target = path()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch, target.name)
            draft.write_text(text, encoding="utf-8")
            draft.replace(target)
    except OSError as error:
        raise FuserError(f"cannot write the tuning cache {target}: {error.strerror}") from error


def _read() -> dict[str, Any]:
    try:
        content = json.loads(path().read_text(encoding="utf-8"))
    except FileNotFoundError:
        return {}
    if not isinstance(content, dict) or content.get("version") != VERSION:
        raise ValueError(f"it is not of version {VERSION}")
    if not isinstance(devices := content.get("devices"), dict):
        raise ValueError("it lists no devices")
    return devices
