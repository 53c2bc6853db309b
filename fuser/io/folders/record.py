"""An output folder's record of the files that we wrote, and so which of them a run may replace or remove."""

import filecmp
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from fuser.errors import FuserError, blaming, shown
from fuser.io.folders.listing import Listing, is_model, is_our_library
from fuser.io.read.external import DataUsers
from fuser.io.write.atomic import STAGE_PREFIX, digest, write_synced

NAME = ".onnx-fuser.json"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Origin:
    """An input folder. It stays the same one when it is edited, and when it is moved."""

    place: str
    """The SHA-256 of `Listing.place`, which is not itself stored, as output folders are published."""
    content: str
    """The SHA-256 of the names and the bytes of the files that a run reads."""
    models: frozenset[str]

    @classmethod
    def of(cls, listing: Listing, names: Collection[str]) -> "Origin":
        root, digests = listing.root, {}
        for name in sorted(names):
            with blaming(root / name, "read it"):
                digests[name] = digest(root / name)
        parts = os.fsencode(listing.place), json.dumps(digests).encode()
        place, content = (hashlib.sha256(part).hexdigest() for part in parts)
        return cls(place, content, frozenset(filter(is_model, names)))


@dataclass(frozen=True)
class Entry:
    """What was written from one input."""

    place: str | None
    content: str | None
    sha256: Mapping[str, str]
    """A model that has changed or gone has "", where the entry is known only by its models."""

    def is_from(self, origin: Origin) -> bool:
        if self.place is None:  # Version 1 does not say, so the names of the models must.
            return all(name in origin.models for name in self.sha256 if is_model(name))
        return self.place == origin.place or self.content == origin.content


def files_in(folder: Path) -> list[str]:
    """Links are listed, and not followed."""
    found = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        found += [Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links)]
    return sorted(found)


def write(folder: Path, entries: Iterable[Entry]) -> None:
    inputs = [asdict(entry) for entry in entries if entry.sha256]
    text = json.dumps({"format_version": FORMAT_VERSION, "inputs": inputs}, indent=2, sort_keys=True)
    write_synced(folder / NAME, [f"{text}\n".encode()])


def read(folder: Path) -> list[Entry]:
    """With only the files that nobody has changed since."""
    path = folder / NAME
    if not os.path.lexists(path):
        return []
    try:
        record = json.loads(path.read_bytes())
        if (version := record["format_version"]) not in (1, FORMAT_VERSION):
            raise FuserError(f"{shown(path)}: its format version {version!r} needs a newer onnx-fuser")
        inputs: list[dict[str, Any]]
        inputs = [{**record, "place": None, "content": None}] if version == 1 else record["inputs"]
        entries = [Entry(each["place"], each["content"], dict(each["sha256"])) for each in inputs]
        names = {name for entry in entries for name in entry.sha256 if _lies_in(folder, name)}
    except (ValueError, TypeError, KeyError, RecursionError):
        raise FuserError(f"{shown(path)}: this record of an earlier run is damaged; remove it") from None
    now = {name: digest(folder / name) for name in names}
    return [_unchanged(entry, now) for entry in entries]


def _unchanged(entry: Entry, now: Mapping[str, str]) -> Entry:
    same = {name: each for name, each in entry.sha256.items() if now.get(name) == each}
    models = filter(is_model, entry.sha256) if same and entry.place is None else ()
    return replace(entry, sha256=dict.fromkeys(models, "") | same)


def _lies_in(folder: Path, name: str) -> bool:
    """As a regular file, with no link on the way."""
    path = Path(name)
    if path.anchor or ".." in path.parts or path.as_posix() != name:
        return False
    return (folder / name).is_file() and (folder / name).resolve() == folder.resolve() / name


class Ownership:
    """The folder as it is now, seen by a run of one input. The folder need not exist."""

    def __init__(self, folder: Path, origin: Origin) -> None:
        self._folder, self._origin = folder, origin
        entries = read(folder)
        self._others = [entry for entry in entries if not entry.is_from(origin)]
        self._ours = {k: v for x in entries if x.is_from(origin) for k, v in x.sha256.items() if v}
        self._theirs = {k for x in self._others for k, v in x.sha256.items() if v}
        alone = self._ours.keys() - self._theirs
        paths = {folder.resolve() / name for name in alone}
        files = (folder / name for name in files_in(folder) if not name.startswith(STAGE_PREFIX))
        self._readers = DataUsers(path for path in files if Path(os.path.realpath(path)) not in paths)
        self.removable = {name for name in alone if not self._readers.of(folder / name)}
        """Written from this input alone, unchanged since, and read by no model that stays."""

    def may_replace(self, name: str) -> bool:
        """A later library runs the models of every earlier one."""
        return name in self.removable or (is_our_library(name) and name in {*self._ours, *self._theirs})

    def data_suffix(self, model: str, preferred: str) -> str:
        """For a data file whose name no model that stays has in use."""
        suffixes = (f".{number}.data" if number else preferred for number in count())
        return next(suffix for suffix in suffixes if not self._readers.of(self._folder / (model + suffix)))

    def check(self, planned: Mapping[str, Path | None]) -> None:
        """`planned` has each name with the file that it will equal, if that is known."""
        for name, content in planned.items():
            for parent in PurePosixPath(name).parents[:-1]:
                folder = self._folder / parent
                if os.path.lexists(folder) and (
                    folder.resolve() != self._folder.resolve() / parent or folder.is_file()
                ):
                    raise FuserError(f"{shown(folder)}: cannot write into it: this is a link or a file")
            path = self._folder / name
            if self.may_replace(name) or not os.path.lexists(path):
                continue
            if not (content and path.is_file() and filecmp.cmp(content, path, shallow=False)):
                raise FuserError(
                    f"{shown(path)}: this is in the way, and {self._claim(name)}; move it, or name "
                    "another folder"
                )

    def _claim(self, name: str) -> str:
        if reader := self._readers.of(self._folder / name):
            return f"the model {shown(reader)} reads it"
        if name in self._theirs:
            return "it was written from another input"
        return "onnx-fuser did not write it, or it has changed since"

    def entries(self, new: Path) -> list[Entry]:
        """The record, once the files of `new` have come. One that the user had put there stays the user's."""
        known, names = self._ours.keys() | self._theirs, files_in(new)
        digests = {
            name: digest(new / name)
            for name in names
            if name in known or not os.path.lexists(self._folder / name)
        }
        pinned = {k: v for k, v in self._ours.items() if k not in self._theirs and k not in self.removable}
        others = [
            Entry(x.place, x.content, {name: digests.get(name, each) for name, each in x.sha256.items()})
            for x in self._others
        ]
        return [*others, Entry(self._origin.place, self._origin.content, pinned | digests)]
