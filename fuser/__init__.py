"""Fuse the low-bit weights and the layers of ONNX models into a few fast, checked nodes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fuser.errors import CheckError, FuserError

if TYPE_CHECKING:
    from fuser import kernels
    from fuser.api import explain, fuse
    from fuser.run.bench.benchmark import bench
    from fuser.run.engine import ops_library_path, session
    from fuser.run.verify.verification import verify
    from fuser.unfusing import unfuse

__all__ = [
    "CheckError",
    "FuserError",
    "bench",
    "explain",
    "fuse",
    "kernels",
    "ops_library_path",
    "session",
    "unfuse",
    "verify",
]

# Importing onnx takes over a second, which `--help` and users of the kernels alone should not pay.
_HOMES = {
    "bench": "fuser.run.bench.benchmark",
    "explain": "fuser.api",
    "fuse": "fuser.api",
    "ops_library_path": "fuser.run.engine",
    "session": "fuser.run.engine",
    "unfuse": "fuser.unfusing",
    "verify": "fuser.run.verify.verification",
}


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return import_module("fuser.kernels")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'fuser' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
