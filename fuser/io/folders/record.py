"""An output folder's record of the files that we wrote, so that a later run replaces only those."""

import hashlib
import json
import os
from pathlib import Path

from fuser.errors import FuserError
from fuser.io.write.atomic import write_synced
from fuser.storage.faults import shown

NAME = ".onnx-fuser.json"
FORMAT_VERSION = 1


def files_in(folder: Path) -> list[str]:
    """Links are listed, and not followed."""
    found = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        found += [Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links)]
    return sorted(found)


def write(folder: Path) -> None:
    """Record all that is in the folder."""
    files = {name: _digest(folder / name) for name in files_in(folder)}
    text = json.dumps({"format_version": FORMAT_VERSION, "sha256": files}, indent=2)
    write_synced(folder / NAME, [f"{text}\n".encode()])


def own_files(folder: Path) -> set[str]:
    """Those that we wrote, and that nobody has changed since."""
    path = folder / NAME
    if not os.path.lexists(path):
        return set()
    try:
        record = json.loads(path.read_bytes())
        if (version := record["format_version"]) != FORMAT_VERSION:
            raise FuserError(f"{shown(path)}: its format version {version!r} needs a newer onnx-fuser")
        files = dict(record["sha256"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise FuserError(f"{shown(path)}: this record of an earlier run is damaged; remove it") from None
    return {name for name in files if _lies_in(folder, name) and _digest(folder / name) == files[name]}


def _lies_in(folder: Path, name: str) -> bool:
    """As a regular file, with no link on the way."""
    path = Path(name)
    if path.anchor or ".." in path.parts or path.as_posix() != name:
        return False
    return (folder / name).is_file() and (folder / name).resolve() == folder.resolve() / name


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
