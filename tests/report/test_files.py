import json
import re
from dataclasses import fields
from html.parser import HTMLParser
from pathlib import Path
from typing import get_args

import pytest

from fuser import FuserError
from fuser.report.files import check_report_path, write_report
from fuser.report.phrases import printable
from fuser.results.report import (
    FolderReport,
    LayerReport,
    Loss,
    Matrix,
    Reason,
    Report,
    Step,
    Storage,
    Suggestion,
    WeightReport,
)
from matchers.graph.refusals import LayerCode, WeightCode
from tests.report import samples


def written(report, path):
    write_report(report, path)
    return path.read_text("utf-8")


def test_json_holds_the_whole_report(tmp_path):
    data = json.loads(written(samples.llama(refused=(0,)), tmp_path / "report.json"))
    assert data["format_version"] == 1
    assert data["counts"] == {"fused": 224, "rewritten": 0, "kept": 0, "left": 1}
    assert data["operators_after"]["MatMulNBits"] == 224
    first, refused = data["weights"][0], data["weights"][6]
    assert (first["k"], first["bits"], first["proof"], first["reason"]) == (4096, 4, "bit-exact", None)
    assert first["chain"][-1]["shape"] == ["batch", None, 4096]
    assert refused["reason"]["code"] == "non-linear"
    assert refused["reason"]["node"] in [step["name"] for step in refused["chain"]]


def test_json_keeps_names_exactly_and_is_safe_to_print(tmp_path):
    text = written(samples.hostile(), tmp_path / "report.JSON")
    assert json.loads(text)["weights"][0]["name"] == samples.HOSTILE
    assert text.replace("\n", "").isprintable()


def test_every_json_field_and_reason_code_is_documented():
    manual = (Path(__file__).resolve().parents[2] / "docs/reference/report.md").read_text("utf-8")
    kinds = (Report, WeightReport, LayerReport, Step, Reason, Storage, Matrix, Suggestion, Loss, FolderReport)
    names = {field.name for kind in kinds for field in fields(kind)}
    assert set(names) <= set(re.findall(r"`([\w-]+)`", manual))
    refusals = (Path(__file__).parents[2] / "docs/reference/weights.md").read_text()
    assert set(get_args(WeightCode)) <= set(re.findall(r"`([\w-]+)`", refusals))
    misses = (Path(__file__).parents[2] / "docs/reference/layers.md").read_text()
    assert set(get_args(LayerCode)) <= set(re.findall(r"`([\w-]+)`", misses))


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for key, value in attrs if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_refers_to_nothing_outside_itself(tmp_path):
    source = written(samples.llama(refused=(0,)), tmp_path / "report.html")
    assert all(f'id="{link.removeprefix("#")}"' in source for link in Page(source).links)
    assert not re.search(r"https?:|url\(|@import", source)


def test_names_stay_text_in_the_page(tmp_path):
    page = Page(written(samples.hostile(), tmp_path / "report.html"))
    assert page.tags.count("script") == 1
    assert "img" not in page.tags
    assert printable(samples.HOSTILE) in page.text


def test_a_page_with_no_weights(tmp_path):
    page = Page(written(samples.report(source=None), tmp_path / "report.html"))
    assert "nothing to fuse" in page.text
    assert "table" not in page.tags


@pytest.mark.parametrize("name", ["report.txt", "report", "taken.json"])
def test_a_bad_path_is_refused(tmp_path, name):
    (tmp_path / "taken.json").mkdir()
    with pytest.raises(FuserError, match=name):
        check_report_path(tmp_path / name)
