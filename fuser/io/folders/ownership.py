"""Which files of an output folder a run may replace or remove."""

import filecmp
import os
from collections.abc import Mapping
from itertools import count
from pathlib import Path, PurePosixPath

from fuser.errors import FuserError, shown
from fuser.io.folders import record
from fuser.io.folders.listing import is_our_library
from fuser.io.folders.record import Entry, Origin
from fuser.io.read.external import DataUsers
from fuser.io.write.atomic import STAGE_PREFIX, digest


class Ownership:
    """The folder as it is now, seen by a run of one input. The folder need not exist."""

    def __init__(self, folder: Path, origin: Origin) -> None:
        self._folder, self._origin = folder, origin
        entries = record.read(folder)
        self._others = [entry for entry in entries if not entry.is_from(origin)]
        self._ours = {k: v for x in entries if x.is_from(origin) for k, v in x.sha256.items() if v}
        self._theirs = {k for x in self._others for k, v in x.sha256.items() if v}
        alone = self._ours.keys() - self._theirs
        paths = {folder.resolve() / name for name in alone}
        files = (folder / name for name in record.files_in(folder) if not name.startswith(STAGE_PREFIX))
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
        known, names = self._ours.keys() | self._theirs, record.files_in(new)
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
