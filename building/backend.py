"""The build backend: scikit-build-core's, with Zig as the compiler where the system has none that serves.

It adds two settings, which pip and build take after -C:

    compiler=auto|system|zig    `system` never fetches Zig, and `zig` always does
    platform=NAME               a wheel for one of PLATFORMS, built by Zig on any machine
"""

from dataclasses import dataclass

from scikit_build_core import build as base

from building import compilers
from building.platforms import PLATFORMS, Platform, this_platform

Settings = dict[str, str | list[str]]


@dataclass(frozen=True)
class _Choice:
    settings: Settings
    """For scikit-build-core."""
    zig_for: Platform | None = None
    insists: bool = False
    """Whether Zig was asked for, and is not merely the fallback."""

    @property
    def requirements(self) -> list[str]:
        return [compilers.ZIG] if self.zig_for else []

    def for_building(self) -> Settings:
        if self.zig_for is None:
            return self.settings
        program = compilers.zig_program()
        if program is None:  # without build isolation, nothing is fetched
            if self.insists:
                raise SystemExit(f"Zig is missing: pip install '{compilers.ZIG}'")
            return self.settings
        if not (self.insists or compilers.zig_runs(program, self.zig_for)):
            return self.settings  # the package still installs, without the library
        return self.settings | _defining(compilers.zig_definitions(program, self.zig_for))


def _choose(given: Settings | None) -> _Choice:
    settings = dict(given or {})
    compiler = _take(settings, "compiler", ["auto", "system", "zig"])
    name = _take(settings, "platform", list(PLATFORMS))
    if name and compiler == "system":
        raise SystemExit("only Zig builds for a named platform, so leave out compiler=system")
    target = PLATFORMS[name] if name else this_platform()
    insists = bool(name) or compiler == "zig"
    if insists and target is None:
        raise SystemExit(f"Zig is set up only for {', '.join(PLATFORMS)}")
    if name:
        settings["wheel.tags"] = f"py3-none-{PLATFORMS[name].tag}"
    if not insists and (command := compilers.system_compiler()):
        return _Choice(_defining({"CMAKE_CXX_COMPILER": ";".join(command)}) | settings)
    if compiler == "system" or target is None:
        return _Choice(settings)
    # Visual Studio's generator, the default on Windows, would choose its own compiler.
    return _Choice(settings | _defining({"CMAKE_GENERATOR": "Ninja"}), target, insists)


def _take(settings: Settings, key: str, choices: list[str]) -> str | None:
    value = settings.pop(key, None)
    if value is not None and value not in choices:
        raise SystemExit(f"{key}={value} is not one of {', '.join(choices)}")
    return None if value is None else str(value)


def _defining(definitions: dict[str, str]) -> Settings:
    return {f"cmake.define.{name}": value for name, value in definitions.items()}


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    choice = _choose(config_settings)
    return [*base.get_requires_for_build_wheel(choice.settings), *choice.requirements]


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    choice = _choose(config_settings)
    return [*base.get_requires_for_build_editable(choice.settings), *choice.requirements]


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Settings | None = None) -> str:
    return base.prepare_metadata_for_build_wheel(metadata_directory, _choose(config_settings).settings)


def prepare_metadata_for_build_editable(
    metadata_directory: str, config_settings: Settings | None = None
) -> str:
    return base.prepare_metadata_for_build_editable(metadata_directory, _choose(config_settings).settings)


def build_wheel(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    return base.build_wheel(wheel_directory, _choose(config_settings).for_building(), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    return base.build_editable(wheel_directory, _choose(config_settings).for_building(), metadata_directory)


def build_sdist(sdist_directory: str, config_settings: Settings | None = None) -> str:
    return base.build_sdist(sdist_directory, _choose(config_settings).settings)
