"""The version numbers of a runtime's releases, such as "1.24"."""

from collections.abc import Iterable
from itertools import takewhile

VERSION = r"[0-9]{1,9}(\.[0-9]{1,9})*"


def installed_release() -> str:
    """Of onnxruntime, without a suffix such as `.dev20260801`."""
    import onnxruntime  # Slow to load, and a profile is read without it.

    return ".".join(takewhile(str.isdecimal, onnxruntime.__version__.split(".")))


def version_key(version: str) -> tuple[int, ...]:
    """Sorts releases by age. Trailing zeros are dropped, so that 1.24.0 is the same release as 1.24."""
    parts = [int(part) for part in version.split(".")]
    while parts and not parts[-1]:
        parts.pop()
    return tuple(parts)


def newest(versions: Iterable[str | None]) -> str | None:
    return max(filter(None, versions), key=version_key, default=None)


def is_newer(version: str | None, other: str | None) -> bool:
    """False where either is not known."""
    return version is not None and other is not None and version_key(version) > version_key(other)
