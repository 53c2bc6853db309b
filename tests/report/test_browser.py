"""The page in headless Chromium. driver.html does the clicking."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fuser.report.files import write_report
from tests.report import samples

pytestmark = pytest.mark.slow

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = (
    *("--headless", "--disable-gpu", "--no-first-run", "--allow-file-access-from-files", "--dump-dom"),
    *("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
)
DOWN = "model.layers.{}.mlp.down_proj.weight".format


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    browser = next(filter(None, map(shutil.which, BROWSERS)), None)
    if browser is None:
        pytest.skip("no Chromium on PATH")
    folder = tmp_path_factory.mktemp("pages")
    write_report(samples.llama(refused=(3, 20)), folder / "llama.html")
    write_report(samples.hostile(), folder / "hostile.html")
    driver = Path(shutil.copy(Path(__file__).with_name("driver.html"), folder))
    # Chromium does not start as root with its sandbox on.
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *FLAGS, *as_root, f"--user-data-dir={folder / 'profile'}", driver.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=180).stdout
    return json.loads(html.unescape(re.search(r'<pre id="seen">(.*?)</pre>', dom)[1]))


def test_refusals_come_first_and_each_chain_is_drawn_once(seen):
    assert seen["sections"] == ["left", "fused", "operators", "weights"]
    assert seen["faults"] == ["Tanh"]
    assert seen["chains"] == [1, 2]
    assert seen["atFirst"][:2] == [DOWN(3), DOWN(20)]
    assert len(seen["atFirst"]) == 225


def test_the_style_applies_and_fits_a_phone(seen):
    assert seen["background"] != "rgba(0, 0, 0, 0)"
    assert seen["overflows"] == [False, False, False]


def test_sorting_goes_by_value(seen):
    assert [name for name in seen["byName"] if "down" in name] == [DOWN(layer) for layer in range(32)]
    assert seen["bySize"][-1] == seen["bySizeReversed"][0] == "lm_head.weight"
    assert "self_attn" in seen["bySize"][0]


def test_filtering(seen):
    assert sorted(seen["filtered"]) == [DOWN(3), DOWN(30), DOWN(31)]
    assert (seen["filteredAndLeft"], seen["count"]) == ([DOWN(3)], "1 of 225 shown")


def test_a_name_runs_no_script(seen):
    assert seen["hostileTitle"].endswith(" - onnx-fuser")
