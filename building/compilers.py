"""Finds the system's compiler, and tells CMake how to use it, or Zig's."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from building.platforms import Platform

ZIG = "ziglang==0.17.*"
"""Zig changes from one release to the next, and so does the speed of what it compiles."""

_HERE = Path(__file__).resolve().parent


def system_compiler() -> list[str] | None:
    """The command of one that builds a library which needs no C++ runtime beside it."""
    if sys.platform == "win32":  # MSVC lacks the vector extensions, and MinGW's GCC misaligns AVX spills
        return None
    commands = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["c++"], ["g++"], ["clang++"]]
    return next(filter(_suffices, commands), None)


def _suffices(command: list[str]) -> bool:
    runtime = [] if sys.platform == "darwin" else ["-static-libstdc++", "-static-libgcc"]
    return _builds_the_probe([*command, *runtime])


def zig_runs(program: Path, target: Platform) -> bool:
    """It only compiles. Linking would first build Zig's runtime, which takes a minute."""
    return _builds_the_probe([str(program), "c++", "-target", target.zig_target, "-c"])


def _builds_the_probe(command: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-std=c++17", str(_HERE / "probe.cpp"), "-o", str(Path(folder, "probe"))]
        try:
            return subprocess.run([*command, *arguments], capture_output=True).returncode == 0
        except OSError:
            return False


def zig_program() -> Path | None:
    package = importlib.util.find_spec("ziglang")
    found = package and package.origin and shutil.which("zig", path=Path(package.origin).parent)
    return Path(found).absolute() if found else None


def zig_definitions(program: Path, target: Platform) -> dict[str, str]:
    return {
        "CMAKE_TOOLCHAIN_FILE": (_HERE / "zig.cmake").as_posix(),
        "CMAKE_SYSTEM_NAME": target.system,
        "CMAKE_SYSTEM_PROCESSOR": target.processor,
        "FUSER_ZIG": program.as_posix(),
        "FUSER_ZIG_TARGET": target.zig_target,
    }
