import os
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings

from tests.graphs import Graph
from tests.running import native_library

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Here and not in pyproject.toml, because CI also runs copies of the tests without that file."""
    config.addinivalue_line("markers", "slow: left out of the quick run, as it takes over 0.2 s")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Also `slow` are all cases of a test but its first and its last, and the tests that read ../shared."""
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    for same in cases.values():
        for item in same if "shared_models" in same[0].fixturenames else same[1:-1]:
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def g():
    return Graph()


@pytest.fixture(scope="session")
def native():
    native_library()


@pytest.fixture(params=["onnxruntime", "fuser"])
def target(request):
    if request.param == "fuser":
        native_library()
    return request.param


@pytest.fixture(autouse=sys.platform == "win32")
def skip_without_links_and_pipes(tmp_path, monkeypatch):  # pytest itself makes a link for tmp_path
    """Windows makes symbolic links only in developer mode, and Wine only says that it has."""
    make_link = Path.symlink_to

    def symlink_to(link, *arguments, **options):
        with suppress(OSError):
            make_link(link, *arguments, **options)
        if not link.is_symlink():
            pytest.skip("no symbolic links")

    monkeypatch.setattr(Path, "symlink_to", symlink_to)
    monkeypatch.setattr(os, "mkfifo", lambda *_: pytest.skip("no pipes in folders"), raising=False)


@pytest.fixture(scope="session")
def shared_models():
    """Other projects' models and the full set of exports, which live beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "models"
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    return folder
