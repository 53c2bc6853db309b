"""Shows a folder as it will be, while the folder itself is being changed out of sight."""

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
def curtained(folder: Path, leaving: Collection[str], coming: Path) -> Iterator[Path]:
    """Gives the place where the folder is meanwhile.

    A twin of hard links, without the names `leaving` and with the files of `coming`, takes its place in one
    step. A kill thus leaves the old state or the new one. Where the system cannot link or exchange, the
    folder stays in view.
    """
    with ExitStack() as stack:
        place = folder
        if sys.platform != "win32" and not any(islice(folder.rglob("*"), _MOST_ENTRIES, None)):
            with suppress(OSError):
                twin = stack.enter_context(staging(folder)) / "twin"
                _link(folder, twin, leaving)
                _link(coming, twin, ())
                linked = {name: (twin / name).lstat().st_ino for name in files_in(twin)}
                stack.callback(_restore, folder, folder.stat(), twin, linked)
                _exchange(folder, twin)
                place = twin
        yield place


def _link(folder: Path, twin: Path, without: Collection[str]) -> None:
    def ignored(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name).relative_to(folder).as_posix() in without]

    shutil.copytree(folder, twin, symlinks=True, ignore=ignored, copy_function=os.link, dirs_exist_ok=True)


def _restore(folder: Path, original: os.stat_result, twin: Path, linked: dict[str, int]) -> None:
    """The disk is asked, because Ctrl-C can land between the exchange and any flag."""
    if os.path.samestat(folder.stat(), original):
        return
    _exchange(folder, twin)
    for name in files_in(twin):
        if (twin / name).lstat().st_ino != linked.get(name):  # another program wrote it just now
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (twin / name).replace(folder / name)


def _exchange(one: Path, other: Path) -> None:
    system, first, second = ctypes.CDLL(None, use_errno=True), os.fsencode(one), os.fsencode(other)
    if hasattr(system, "renameat2"):
        failed = system.renameat2(_WORKING_FOLDER, first, _WORKING_FOLDER, second, _EXCHANGE)
    else:
        failed = not hasattr(system, "renamex_np") or system.renamex_np(first, second, _EXCHANGE)
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
