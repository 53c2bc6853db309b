"""`--fast`: what it stands for, what it leaves out, and that a caller's program still runs."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper

import fuser
from fuser.formats import SHARED_CACHE
from fuser.kernels import library
from fuser.report.advice import next_step
from tests.fusing.building import decoder, put
from tests.fusing.test_pairs import PAIRS
from tests.models.exports import export
from tests.running import assert_close, run

FAST = ("--target fuser", "--quantize int8", "--accuracy int8")


def left_out(report):
    (note,) = (note for note in report.notes if note.startswith("--fast leaves out"))
    return note


def ends(model):
    """As a caller sees them."""
    session = fuser.session(model)
    return [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]


@pytest.fixture
def product(g):
    return g.case(g.MatMul(g.x(3, 64), g.normal(64, 32))).model


@pytest.mark.parametrize(
    ("given", "flags", "bits", "accuracy"),
    [
        ({}, FAST, 8, "int8"),
        ({"quantize": "int4"}, FAST[::2], 4, "int8"),
        ({"accuracy": "exact"}, FAST[:2], 8, "exact"),
        ({"target": "onnxruntime"}, FAST[1:], 8, "int8"),
        ({"target": "cuda"}, FAST[1:2], 8, "exact"),
        ({"target": "migraphx"}, (), None, None),
    ],
)
def test_another_option_overrides_it(native, product, given, flags, bits, accuracy):
    report = fuser.explain(product, fast=True, **given)
    assert (report.fast, report.target) == (flags, given.get("target", "fuser"))
    assert [(x.bits, x.accuracy) for x in report.weights] == [(bits, accuracy)] * bool(bits)
    assert "--shared-cache (" in left_out(report) and "--skip-padding (" in left_out(report)


def test_without_the_library_it_writes_for_stock(product, monkeypatch):
    monkeypatch.setattr(library, "missing", lambda: "the native library was not built")
    report = fuser.explain(product, fast=True)
    assert (report.target, report.fast) == ("onnxruntime", FAST[1:])
    assert "--target fuser (the native library was not built" in left_out(report)


@pytest.mark.parametrize("given", [{"shared_cache": True}, {"skip_padding": True}, {"cache_type": "int8"}])
def test_an_option_that_was_given_must_still_apply(product, given):
    with pytest.raises(fuser.FuserError, match="cannot be applied"):
        fuser.fuse(product, fast=True, **given)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "option"), [("optimum_llama", "shared_cache"), ("optimum_bert", "skip_padding")]
)
def test_it_writes_what_its_flags_write(native, name, option):
    model = export(name)
    result = fuser.fuse(model, fast=True)
    assert result.report.fast == (*FAST, f"--{option.replace('_', '-')}")
    assert (
        result.model
        == fuser.fuse(model, target="fuser", quantize="int8", accuracy="int8", **{option: True}).model
    )
    assert ends(result.model) == ends(model)


@pytest.mark.slow
def test_a_cache_that_cannot_be_shared_stays_as_it_is(tmp_path):
    """That shows only once the attentions are fused. genai must then not be told to share it."""
    model = export("optimum_llama")
    model.graph.node.append(helper.make_node("Neg", ["past_key_values.1.key"], ["extra"]))
    model.graph.output.append(helper.make_tensor_value_info("extra", onnx.TensorProto.FLOAT, [None] * 4))
    config = {"model": {"type": "llama", "decoder": {"filename": "model.onnx"}}}
    source = put(tmp_path / "in", {"model.onnx": model, "genai_config.json": config})
    (report,) = fuser.fuse(source, tmp_path / "out", fast=True, target="onnxruntime").report.models
    assert "--shared-cache (" in left_out(report) and "--shared-cache" not in report.fast
    assert "search" not in json.loads((tmp_path / "out" / "genai_config.json").read_text())
    result = onnx.load(tmp_path / "out" / "model.onnx")
    assert SHARED_CACHE not in {entry.key for entry in result.metadata_props}
    feed = {x.name: np.full((1, 2, 2, 16), 0.1, np.float32) for x in model.graph.input}
    feed |= {"input_ids": np.array([[1, 2]]), "position_ids": np.array([[2, 3]])}
    feed["attention_mask"] = np.ones((1, 4), np.int64)
    assert_close(run(result, feed), run(model, feed), 0.05)


@pytest.mark.slow
def test_an_encoder_decoder_keeps_its_inputs_and_outputs(native, tmp_path):
    source = shutil.copytree(PAIRS / "mobius_t5", tmp_path / "in")
    report = fuser.fuse(source, tmp_path / "out", fast=True).report
    assert sorted(x.fast[3:] for x in report.models) == [(), ("--shared-cache",)]  # Its decoder has no mask.
    # The export declares a wrong rank for its cross keys, which any run corrects.
    assert all(ends(x.output) == ends(fuser.fuse(x.source).model) for x in report.models)
    assert any("--shared-cache would spare" in note for note in report.notes)


@pytest.mark.slow
def test_genai_also_gets_a_smaller_cache_and_the_last_logits(native, tmp_path):
    (report,) = fuser.explain(decoder(tmp_path), fast=True, genai=True).models
    assert report.fast == (*FAST, "--cache-type float16", "--last-logits")


@pytest.mark.slow
def test_it_names_the_shared_cache_that_a_cache_type_needs(native):
    report = fuser.explain(export("optimum_llama"), fast=True, cache_type="float16")
    assert report.fast == (*FAST, "--shared-cache")


@pytest.mark.slow
def test_whisper_is_offered_genai(native, tmp_path):
    source = put(shutil.copytree(PAIRS / "optimum_whisper", tmp_path / "in"), {"tokenizer.json": {}})
    assert next_step(fuser.explain(source, fast=True)).action == "add --genai"


def test_a_folder_says_once_what_no_model_takes(product, tmp_path):
    report = fuser.explain(put(tmp_path, {"a.onnx": product, "b.onnx": product}), fast=True)
    assert "no model of the folder takes a cache" in left_out(report)
    assert not any("--fast" in note for each in report.models for note in each.notes)
