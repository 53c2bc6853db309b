"""Find and load the native library, and declare its C interface (cpp/c_api.h)."""

import ctypes
import functools
import sys
from pathlib import Path

from fuser.errors import FuserError

ABI_VERSION = 1
FILE_NAME = "libonnx_fuser" + {"darwin": ".dylib", "win32": ".dll"}.get(sys.platform, ".so")
# Installed in the library's place by a build that could not compile it.
NOTE_NAME = "not_built.txt"


def _integers(*names: str) -> list[tuple[str, type[ctypes.c_int64]]]:
    return [(name, ctypes.c_int64) for name in names]


class CProblem(ctypes.Structure):
    _fields_ = (
        *_integers("m", "n", "k", "bits", "block_size", "zero_point", "scale_type"),
        *_integers("element_type", "accuracy"),
        ("codebook", ctypes.c_float * 16),
    )


class CPlan(ctypes.Structure):
    _fields_ = _integers("algorithm", "split_k")


class CTuning(ctypes.Structure):
    _fields_ = _integers("panel_rows_exact", "panel_rows_int16", "panel_rows_int8", "split_depth")


_TEXT, _DATA, _INTEGER = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64
_PROBLEM, _PLAN, _TUNING = (ctypes.POINTER(kind) for kind in (CProblem, CPlan, CTuning))
# Each of these returns null, or a sentence that says what is wrong.
_SIGNATURES = {
    "fuser_check_isa": [_TEXT],
    "fuser_default_isa": [ctypes.POINTER(_TEXT)],
    "fuser_get_tuning": [_TEXT, _TUNING],
    "fuser_set_tuning": [_TEXT, _TUNING],
    "fuser_plan": [_TEXT, _PROBLEM, _PLAN],
    "fuser_matmul": [_TEXT, _PROBLEM, _PLAN, _DATA, _DATA, _INTEGER, _DATA, _DATA, _INTEGER],
}


def missing() -> str | None:
    """Why there is no native library, if so."""
    found = _open()
    return found if isinstance(found, str) else None


def load() -> ctypes.CDLL:
    found = _open()
    if isinstance(found, str):
        raise FuserError(found)
    return found


def path() -> str:
    return load()._name


def check(error: bytes | None) -> None:
    """Raise what a function of the library returned."""
    if error is not None:
        raise FuserError(error.decode(errors="replace"))


def _folders() -> list[Path]:
    """This package's folder, then installed copies: Python may import a checkout that was built elsewhere."""
    return [Path(__file__).parent, *(Path(entry, "fuser", "kernels") for entry in sys.path if entry)]


@functools.cache
def _open() -> ctypes.CDLL | str:
    faults = []
    for folder in _folders():
        if (folder / FILE_NAME).is_file():
            try:
                return _declare((folder / FILE_NAME).resolve())
            except (OSError, AttributeError) as error:
                faults.append(f"the native library cannot be loaded: {error}")
        elif (folder / NOTE_NAME).is_file():
            note = (folder / NOTE_NAME).read_text(encoding="utf-8").strip()
            faults.append(f"the native library was not built: {note}")
    return faults[0] if faults else "the native library was not built: install the package with pip"


def _declare(file: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(file))
    if library.fuser_abi_version() != ABI_VERSION:
        raise OSError(f"{file} is from another release; reinstall the package")
    for name, arguments in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, _TEXT
    return library
