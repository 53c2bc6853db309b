"""Swaps a folder for a copy of its new state, while the folder itself is being changed."""

import ctypes
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

from fuser.io.folders.record import files_in
from fuser.io.write.atomic import staging

_MOST_ENTRIES = 10_000
_WORKING_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD; RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS


@contextmanager
def swapped_out(folder: Path, leaving: Collection[str], coming: Path) -> Iterator[Path]:
    """Gives the place where the folder is meanwhile.

    A copy of hard links, without the names `leaving` and with the files of `coming`, takes its place in one
    step. A kill thus leaves the old state or the new one. Where the system cannot link or exchange, the
    folder stays in view.
    """
    with ExitStack() as stack:
        place = folder
        if sys.platform != "win32" and not any(islice(folder.rglob("*"), _MOST_ENTRIES, None)):
            with suppress(OSError):
                copy = stack.enter_context(staging(folder)) / "copy"
                _link(folder, copy, leaving)
                _link(coming, copy, ())
                linked = {name: (copy / name).lstat().st_ino for name in files_in(copy)}
                stack.callback(_restore, folder, folder.stat(), copy, linked)
                _exchange(folder, copy)
                place = copy
        yield place


def _link(folder: Path, copy: Path, without: Collection[str]) -> None:
    def ignored(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name).relative_to(folder).as_posix() in without]

    shutil.copytree(folder, copy, symlinks=True, ignore=ignored, copy_function=os.link, dirs_exist_ok=True)


def _restore(folder: Path, original: os.stat_result, copy: Path, linked: dict[str, int]) -> None:
    """The disk is asked, because Ctrl-C can land between the exchange and any flag."""
    if os.path.samestat(folder.stat(), original):
        return
    _exchange(folder, copy)
    for name in files_in(copy):
        if (copy / name).lstat().st_ino != linked.get(name):  # another program wrote it just now
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).replace(folder / name)


def _exchange(one: Path, other: Path) -> None:
    system, first, second = ctypes.CDLL(None, use_errno=True), os.fsencode(one), os.fsencode(other)
    if hasattr(system, "renameat2"):
        failed = system.renameat2(_WORKING_FOLDER, first, _WORKING_FOLDER, second, _EXCHANGE)
    else:
        failed = not hasattr(system, "renamex_np") or system.renamex_np(first, second, _EXCHANGE)
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
