"""The systems that wheels are made for."""

import platform
import sys
import sysconfig
from dataclasses import dataclass


@dataclass(frozen=True)
class Platform:
    system: str
    """As CMake names it."""
    processor: str
    zig_target: str
    """It names the oldest release of the system that the library runs on."""
    tag: str


# The C library and macOS are no newer than onnxruntime's own wheels need.
PLATFORMS = {
    "linux-x86_64": Platform("Linux", "x86_64", "x86_64-linux-gnu.2.27", "manylinux_2_27_x86_64"),
    "linux-aarch64": Platform("Linux", "aarch64", "aarch64-linux-gnu.2.27", "manylinux_2_27_aarch64"),
    "windows-x86_64": Platform("Windows", "x86_64", "x86_64-windows-gnu", "win_amd64"),
    "macos-arm64": Platform("Darwin", "arm64", "aarch64-macos.14.0", "macosx_14_0_arm64"),
}


def this_platform() -> Platform | None:
    """That of this Python, which under emulation is not the machine's."""
    name = sysconfig.get_platform()
    if name.startswith("macosx"):  # a universal Python names both of its processors
        return PLATFORMS.get(f"macos-{platform.machine()}")
    if name.startswith("linux") and platform.libc_ver()[0] != "glibc":
        return None
    return PLATFORMS.get(name.replace("win-amd64", "windows-x86_64")) if sys.maxsize > 2**32 else None
