import json
import re
from dataclasses import replace

from fuser.report.explanation import render_explanation
from fuser.report.summary import render_summary
from fuser.results.report import FolderReport
from tests.report import samples
from tests.report.test_files import Page, written
from tests.report.test_terminal import words


def folder():
    good, bad = samples.fused("w", 64, 8), samples.left(samples.fused("v", 64, 8))
    models = (
        samples.report(good, source="in/onnx/encoder.onnx", output="out/onnx/encoder.onnx"),
        samples.report(good, bad, source="in/onnx/decoder.onnx", output="out/onnx/decoder.onnx"),
    )
    return FolderReport("in", "out", models, ("config.json", "tokenizer.json"), ("a note",))


def test_the_summary_gives_the_totals_and_each_models_size():
    text = words(render_summary(folder()))
    assert text.startswith("2 models: fused 2 of 3")
    assert "onnx/encoder.onnx 328 B -> 328 B onnx/decoder.onnx 656 B -> 656 B" in text


def test_the_explanation_gives_each_model_and_then_the_totals():
    text = words(render_explanation(folder()))
    parts = "onnx/encoder.onnx Fused 1 of 1", "onnx/decoder.onnx Fused 1 of 2", "2 models Fused 2 of 3"
    places = [text.index(part) for part in (*parts, "config.json, tokenizer.json", "a note")]
    assert places == sorted(places)


def test_a_single_model_is_not_totalled():
    text = words(render_explanation(replace(folder(), models=folder().models[:1])))
    assert text.count("Fused 1 of 1") == 1
    assert "config.json, tokenizer.json" in text


def test_the_json_holds_each_models_own(tmp_path):
    data = json.loads(written(folder(), tmp_path / "folder.json"))
    assert data["counts"] == {"fused": 2, "rewritten": 0, "kept": 0, "left": 1}
    assert data["copied"] == ["config.json", "tokenizer.json"]
    assert data["models"][1] == json.loads(written(folder().models[1], tmp_path / "model.json"))


def test_the_page_has_no_id_twice_and_no_link_that_leads_nowhere(tmp_path):
    source = written(folder(), tmp_path / "folder.html")
    ids = re.findall(r' id="([^"]*)"', source)
    assert len(ids) == len(set(ids))
    assert {"#model-0", "#model-1"} <= set(Page(source).links) <= {f"#{key}" for key in ids}


def test_a_folder_with_no_model(tmp_path):
    empty = replace(folder(), models=())
    assert "0 models" in words(render_summary(empty))
    assert "0 models" in written(empty, tmp_path / "folder.html")
