"""Which compiler a build gets, and what it fetches. Nothing but the probe is compiled."""

import shutil
import sys
from pathlib import Path

import pytest

from building import backend, compilers
from building.platforms import PLATFORMS

HOST = PLATFORMS["linux-x86_64"]


@pytest.fixture(autouse=True)
def checkout(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    monkeypatch.setattr(backend, "this_platform", lambda: HOST)
    monkeypatch.setattr(backend.base, "build_wheel", lambda folder, settings, metadata: settings)
    monkeypatch.setattr(compilers, "zig_program", lambda: Path("/zig"))
    monkeypatch.setattr(compilers, "zig_runs", lambda program, target: program == Path("/zig"))
    monkeypatch.setenv("CXX", "/nonexistent")


def fetches_zig(**settings):
    return compilers.ZIG in backend.get_requires_for_build_wheel(settings)


def defined(name, **settings):
    return backend.build_wheel("dist", settings).get(f"cmake.define.{name}")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("c++"), reason="needs a system compiler")
def test_a_working_compiler_is_used_and_nothing_is_fetched(monkeypatch):
    monkeypatch.delenv("CXX")
    assert not fetches_zig()
    assert defined("CMAKE_CXX_COMPILER") == "c++"
    assert fetches_zig(compiler="zig")


@pytest.mark.parametrize("command", ["/nonexistent", "false"])
def test_zig_stands_in_for_a_compiler_that_is_missing_or_fails(command, monkeypatch):
    monkeypatch.setenv("CXX", command)
    assert fetches_zig()
    assert compilers.ZIG in backend.get_requires_for_build_editable()
    assert defined("FUSER_ZIG_TARGET") == HOST.zig_target


def test_zig_can_be_declined():
    assert not fetches_zig(compiler="system")
    assert defined("FUSER_ZIG", compiler="system") is None


def test_an_unknown_platform_still_installs(monkeypatch):
    monkeypatch.setattr(backend, "this_platform", lambda: None)
    assert not fetches_zig()
    with pytest.raises(SystemExit, match="only for linux-x86_64"):
        fetches_zig(compiler="zig")


def test_absent_zig_is_an_error_only_if_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(compilers, "zig_program", lambda: None)
    assert defined("FUSER_ZIG") is None
    with pytest.raises(SystemExit, match="Zig is missing"):
        defined("FUSER_ZIG", platform="macos-arm64")


def test_a_zig_that_does_not_run_is_used_only_if_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(compilers, "zig_program", lambda: Path("/broken"))
    assert defined("FUSER_ZIG") is None
    assert defined("FUSER_ZIG", compiler="zig") == "/broken"


def test_a_named_platform_sets_the_target_and_the_tag():
    settings = backend.build_wheel("dist", {"platform": "windows-x86_64"})
    assert settings["wheel.tags"] == "py3-none-win_amd64"
    assert settings["cmake.define.FUSER_ZIG_TARGET"] == "x86_64-windows-gnu"


@pytest.mark.parametrize(
    "settings", [{"compiler": "msvc"}, {"platform": "dos"}, {"platform": "macos-arm64", "compiler": "system"}]
)
def test_bad_settings(settings):
    with pytest.raises(SystemExit, match=r"is not one of|only Zig"):
        fetches_zig(**settings)
