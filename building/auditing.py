"""Checks what a built library needs and offers: python -m building.auditing WHEEL_OR_LIBRARY..."""

import re
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import lief

# What every installation of the system has. No C++ runtime is among them.
_SYSTEM = re.compile(
    r"lib(c|m|dl|pthread)\.so\.\d|ld-linux[-\w]*\.so\.\d"
    r"|kernel32\.dll|api-ms-win-(crt|core)-[-\w]+\.dll"
    r"|/usr/lib/libSystem\.B\.dylib",
    re.IGNORECASE,
)
_ENTRY = "RegisterCustomOps"
_OURS = re.compile(rf"{_ENTRY}|fuser_\w+")
# Zig's linker for macOS cannot hide its own two marks, nor new and delete, which only call malloc and free.
_UNHIDDEN_ON_MACOS = re.compile(r"_mh_dylib_header|__dso_handle|_Z(n[aw]m|d[al]Pvm?)(St11align_val_t)?")


def faults(library: Path) -> list[str]:
    """An exported C++ runtime would take the place of onnxruntime's, or lose its own to that one."""
    binary: Any = lief.parse(library)
    if isinstance(binary, lief.MachO.Binary):
        needed = [str(each.name) for each in binary.libraries if each.command != each.TYPE.ID_DYLIB]
        exported = [str(each.name).removeprefix("_") for each in binary.exported_symbols]
        exported = [name for name in exported if not _UNHIDDEN_ON_MACOS.fullmatch(name)]
    elif isinstance(binary, lief.PE.Binary):
        needed = [str(each.name) for each in binary.imports]
        exported = [str(each.name) for each in binary.exported_functions]
    else:
        needed = [str(name) for name in binary.libraries]
        exported = [str(each.name) for each in binary.dynamic_symbols if each.exported]
    print(f"{library.name}, {library.stat().st_size:,} bytes, needs {', '.join(needed)}")
    found = [f"it needs {name}" for name in needed if not _SYSTEM.fullmatch(name)]
    found += [f"it exports {name}" for name in exported if not _OURS.fullmatch(name)]
    return found + [f"it lacks {_ENTRY}"] * (_ENTRY not in exported)


def _faults_of_wheel(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        names = [name for name in archive.namelist() if name.startswith("fuser/kernels/libonnx_fuser.")]
        if len(names) != 1:
            return [f"it holds {len(names)} libraries"]
        return faults(Path(archive.extract(names[0], folder)))


def main(paths: list[Path]) -> str | None:
    checks = ((path, _faults_of_wheel if path.suffix == ".whl" else faults) for path in paths)
    return "\n".join(f"{path}: {fault}" for path, check in checks for fault in check(path)) or None


if __name__ == "__main__":
    sys.exit(main([Path(name) for name in sys.argv[1:]]))
