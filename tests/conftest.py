import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
