"""Writes a folder whole or not at all, and replaces only files that an earlier run of its input wrote."""

import ctypes
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path, PurePosixPath

from fuser.errors import InvalidModel, blaming, shown
from fuser.io.folders import record
from fuser.io.folders.listing import is_model
from fuser.io.folders.record import Origin, Ownership
from fuser.io.write import atomic

_MOST_ENTRIES = 10_000
_WORKING_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD; RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS


def check_apart(inputs: Path, names: Iterable[str], output: Path) -> None:
    """Neither folder may lie in the other, and no link of the input may lead into the output."""
    with blaming(output, "write it"):
        if "\0" in str(output):
            raise InvalidModel("cannot write it: this is not a valid path")
        if lies_in(output, inputs) or lies_in(inputs, output):
            raise InvalidModel(
                f"cannot write it: the input {shown(inputs)} is never changed, "
                "so neither folder may be the other or lie inside it"
            )
        if linked := next((name for name in names if lies_in(inputs / name, output)), None):
            raise InvalidModel(f"cannot write it: the input's {linked!r} is a link into this folder")


def check_folder(output: Path) -> None:
    with blaming(output, "write it"):
        real = Path(os.path.realpath(output))
        if not real.parent.is_dir():
            raise InvalidModel(f"cannot write it: the folder {shown(output.parent)} does not exist")
        if real.exists() and not real.is_dir():
            raise InvalidModel("cannot write it: the input is a folder, and this is a file")


def lies_in(path: Path, folder: Path) -> bool:
    """By the disk, and not by the names: a file system may ignore case, or be mounted twice."""
    real = Path(os.path.realpath(path))
    return folder.exists() and any(each.exists() and each.samefile(folder) for each in (real, *real.parents))


@contextmanager
def writing(
    output: Path, origin: Origin, planned: Mapping[str, Path | None]
) -> Iterator[tuple[Path, Ownership]]:
    """Gives an empty folder, whose files reach `output` together, unless the block raises.

    `planned` has the names that are known before the work, each with the file that it will equal, if any.
    """
    with blaming(output, "write it"):
        real = Path(os.path.realpath(output))
        exists, ownership = real.exists(), Ownership(output, origin)
        ownership.check(planned)
        # Inside a folder that exists, as it may be another disk, or the only place that we can write to.
        with atomic.staging(real / record.NAME if exists else real) as stage:
            new = stage / "new"
            new.mkdir()
            yield new, ownership
            with atomic.locked(real.parent, atomic.SECONDS_TO_LOCK):
                if exists:
                    _update(real, stage.name, Ownership(real, origin))
                else:
                    record.write(new, ownership.entries(new))
                    atomic.move(new, real, replace=False)
                atomic.sync_folder(real.parent)


def copy(source: Path, staged: Path) -> None:
    staged.parent.mkdir(parents=True, exist_ok=True)
    with blaming(source, "read it"):
        reader = source.open("rb")
    with reader, staged.open("xb") as writer:
        shutil.copyfileobj(reader, writer)
        writer.flush()
        os.fsync(writer.fileno())
    atomic.copy_mode(source, staged)


def _update(output: Path, stage: str, ownership: Ownership) -> None:
    new, own = output / stage / "new", set(ownership.removable)
    ownership.check({name: new / name for name in record.files_in(new)})
    entries = ownership.entries(new)
    for name in record.files_in(new):
        if ownership.may_replace(name):
            own.add(name)
        elif os.path.lexists(output / name):
            (new / name).unlink()  # The same bytes are there already, in a file that is not ours alone.
    record.write(new, entries)
    # Models leave first and come last, so that one which is there has all that it needs, from the same run.
    coming = sorted(record.files_in(new), key=lambda name: (is_model(name), name != record.NAME))
    leaving = sorted(own, key=is_model, reverse=True) + [record.NAME] * (output / record.NAME).exists()
    with swapped_out(output, {*leaving, stage}, new) as place:
        moves = [(place / name, place / stage / "old" / name) for name in leaving]
        _move_all(moves + [(place / stage / "new" / name, place / name) for name in coming])
        for folder in sorted({x for name in leaving for x in PurePosixPath(name).parents[:-1]}, reverse=True):
            with suppress(OSError):
                (place / folder).rmdir()
        atomic.sync_folder(place)


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """All of them or none. The disk is asked what to undo, because Ctrl-C can land before any flag is set."""
    made: list[Path] = []
    try:
        for source, target in moves:
            made += [folder for folder in reversed(target.parents) if not folder.exists()]
            target.parent.mkdir(parents=True, exist_ok=True)
            atomic.move(source, target, replace=False)
    except BaseException:
        for source, target in reversed(moves):
            if target.exists() and not source.exists():
                atomic.move(target, source, replace=False)
        for folder in reversed(made):
            with suppress(OSError):
                folder.rmdir()
        raise


@contextmanager
def swapped_out(folder: Path, leaving: Collection[str], coming: Path) -> Iterator[Path]:
    """Shows the folder as it will be while it is changed, and gives the place where it is meanwhile.

    A copy of hard links, without the names `leaving` and with the files of `coming`, takes its place in one
    step. A kill thus leaves the old state or the new one. Where the system cannot link or exchange, the
    folder stays in view.
    """
    with ExitStack() as stack:
        place = folder
        if sys.platform != "win32" and not any(islice(folder.rglob("*"), _MOST_ENTRIES, None)):
            with suppress(OSError):
                copy = stack.enter_context(atomic.staging(folder)) / "copy"
                _link(folder, copy, leaving)
                _link(coming, copy, ())
                linked = {name: (copy / name).lstat().st_ino for name in record.files_in(copy)}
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
    for name in record.files_in(copy):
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
