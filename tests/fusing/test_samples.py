"""`--calibrate`: where the samples come from, and the loss that is measured on others."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import tokenizers
from onnx import helper

import fuser
from fuser.errors import FuserError
from fuser.fusing import model as fusing
from fuser.fusing.sampling import runner, writing
from fuser.pipeline import skipped
from tests.fusing.building import put
from tests.models.exports import export
from tests.running import run

pytestmark = pytest.mark.slow

MODELS = Path(__file__).parents[2] / "onnx_models"
WORDS = [f"w{number}" for number in range(40)]
PAGE = "\n".join(" ".join(line) for line in np.random.default_rng(0).choice(WORDS, (12, 10)))


@pytest.fixture
def drawn(monkeypatch):
    """What each model's passes were given. They run without it, and mostly without the layers, for speed."""
    found, passes = [], fusing.run

    def spy(model, job, notes):
        found.append(job.draw_samples and job.draw_samples())
        skip = job.skip if job.shared_cache else skipped("layers")
        return passes(model, replace(job, draw_samples=None, skip=skip), notes)

    monkeypatch.setattr(fusing, "run", spy)
    return found


def with_tokenizer(folder, name, template="[CLS] $A [SEP]"):
    ids = {word: number for number, word in enumerate(["[UNK]", "[CLS]", "[SEP]", *WORDS])}
    tokenizer = {
        "model": {"type": "WordLevel", "vocab": ids, "unk_token": "[UNK]"},
        "pre_tokenizer": {"type": "Whitespace"},
        "truncation": {"max_length": 8, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
    }
    put(folder, {"model.onnx": export(name), "tokenizer.json": tokenizer, "page.txt": PAGE})
    made = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    specials = [("[CLS]", 1), ("[SEP]", 2)]
    made.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=specials)
    made.save(str(folder / "tokenizer.json"))
    return folder / "model.onnx"


def texts(samples, name="input_ids"):
    return [tuple(text) for sample in samples for text in sample[name].tolist()]


def test_a_decoder_writes_the_same_texts_each_time_and_they_are_its_own(drawn, tmp_path):
    model, steps = export("optimum_llama"), []
    report = fuser.fuse(
        model, tmp_path / "a.onnx", quantize="int4", progress=lambda *x: steps.append(x)
    ).report
    fuser.explain(model, quantize="int4")
    first, second = drawn
    assert texts(first.samples) == texts(second.samples)
    assert not {*texts(first.samples)} & {*texts(first.probes)}
    [sample] = first.samples
    logits, tokens = run(model, sample)[0][:, :-1], sample["input_ids"][:, 1:, None]
    assert np.take_along_axis(logits, tokens, 2).mean() > logits.mean() + logits.std() / 4
    assert (first.outputs, first.logits, report.loss.samples) == (["logits"], True, "self")
    assert steps == sorted(set(steps))
    assert steps[-1][0] == steps[-1][1]
    assert [path.name for path in tmp_path.iterdir()] == ["a.onnx"]


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"quantize": "int4", "calibrate": "none"}])
def test_the_loss_is_measured_without_calibration_too(drawn, options):
    report = fuser.explain(export("optimum_gpt2"), **options)
    assert (drawn, report.calibration, report.loss.samples) == ([None], None, "self")
    assert (0 < report.loss.distances[0].kl < 1e-3) == (options["quantize"] == "int8")


def test_the_loss_is_the_same_through_another_interface(drawn, native):
    plain, changed = (
        fuser.explain(export("optimum_llama"), quantize="int4", target="fuser", **options).loss
        for options in ({}, {"shared_cache": True, "last_logits": True})
    )
    assert changed.rows == plain.rows
    assert changed.distances[0].kl == pytest.approx(plain.distances[0].kl, rel=1e-3)


def test_a_large_model_is_never_loaded_whole(drawn, monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "_LARGE_BYTES", 0)
    monkeypatch.setattr(runner, "_MOST_LOADED_BYTES", 0)
    monkeypatch.setattr(runner, "load", None)
    monkeypatch.setattr(writing, "_LARGEST_BATCH", 12)
    report = fuser.fuse(export("optimum_llama"), tmp_path / "a.onnx", quantize="int4").report
    assert len({*texts(drawn[0].samples)}) == 16
    assert report.loss.samples == "self"
    assert [path.name for path in tmp_path.iterdir()] == ["a.onnx"]


@pytest.mark.parametrize("name", ["builder_qwen3_5", "mobius_mamba2"])
def test_the_states_of_a_hybrid_start_at_zero(drawn, name):
    path = MODELS / "hybrids" / name / "model.onnx"
    assert fuser.explain(path, quantize="int4").loss.samples == "self"
    starts = (x for x in drawn[0].samples if not any(y.any() for y in x.values() if y.dtype.kind == "f"))
    assert run(onnx.load(path), next(starts))


def bigram(g, positions):
    """Without a cache, and with a table of positions that only a run shows the end of."""
    ids = g.input(np.zeros((1, 3), np.int64), ("batch", "tokens"))
    places = g.CumSum(g.Add(g.Mul(ids, np.int64(0)), np.int64(1)), np.int64(1), exclusive=1)
    hidden = g.Add(g.Gather(g.normal(64, 32), ids), g.Gather(g.normal(positions, 32), places))
    g.MatMul(hidden, g.normal(32, 64) / 4, outputs=["logits"])
    return g.case("logits").model


def test_a_decoder_without_a_cache_and_with_few_positions(g, drawn):
    model = bigram(g, 10)
    assert fuser.explain(model, quantize="int4").loss.samples == "self"
    assert all(run(model, sample) for sample in drawn[0].samples)


def test_a_text_that_has_ended_goes_on():
    logits, found, random = np.eye(50)[None, 7] * 30, np.zeros((1, 1), np.int64), np.random.default_rng(0)
    for _ in range(63):
        found = np.column_stack([found, writing._next_tokens(logits, found, (), random)])
    assert 4 < (found == 7).sum() < 12


def test_a_decoder_that_cannot_write_is_rounded_with_a_note(g, drawn):
    model = bigram(g, 2)
    report = fuser.explain(model, quantize="int4")
    assert (drawn, report.loss) == ([None], None)
    assert any("the loss could not be measured" in note for note in report.notes)


def test_a_decoder_of_vectors_writes_with_the_embedding_beside_it(drawn, tmp_path):
    model = export("optimum_llama")
    graph = model.graph
    gather = next(node for node in graph.node if node.op_type == "Gather" and node.input[1] == "input_ids")
    [table] = (x for x in graph.initializer if x.name == gather.input[0])
    vectors = helper.make_tensor_value_info(
        gather.output[0], 1, ["batch_size", "sequence_length", table.dims[1]]
    )
    embedding = helper.make_graph([gather], "embedding", [graph.input[0]], [vectors], [table])
    graph.node.remove(gather)
    graph.input[0].CopyFrom(vectors)
    for node in (node for node in graph.node if node.input[:1] == ["input_ids"]):
        node.input[0] = vectors.name
    embedding = helper.make_model(embedding, opset_imports=model.opset_import, ir_version=model.ir_version)
    report = fuser.explain(put(tmp_path, {"a.onnx": model, "b.onnx": embedding}), quantize="int4")
    assert report.models[0].loss.samples == "self"
    assert np.isin(drawn[0].samples[0][vectors.name], onnx.numpy_helper.to_array(table)).all()


def test_an_encoder_gets_windows_of_a_page(drawn, tmp_path):
    path = with_tokenizer(tmp_path, "optimum_bert")
    report = fuser.explain(path, quantize="int4", calibrate=tmp_path / "page.txt")
    (tmp_path / "windows.txt").write_text(PAGE, "utf-8-sig", newline="\r\n")
    fuser.explain(path, quantize="int4", calibrate=tmp_path / "windows.txt")
    found, kept = texts(drawn[0].samples), " ".join(PAGE.split()[:100])
    assert found == texts(drawn[1].samples)
    assert {(len(text), text[0], text[-1]) for text in found} == {(16, 1, 2), (32, 1, 2)}
    plain = [" ".join(f"w{token - 3}" for token in text[1:-1]) for text in found]
    assert 0.2 < np.mean([text in kept for text in plain]) < 0.4  # the others have random words
    assert not any(" ".join(PAGE.split()[-4:]) in text for text in plain)
    assert not any(sample["token_type_ids"].any() for sample in drawn[0].samples)
    assert (report.loss.samples, drawn[0].logits) == ("text", False)


def test_a_decoder_adds_its_own_texts_to_a_page(drawn, tmp_path):
    path = with_tokenizer(tmp_path, "optimum_llama", "[CLS] $A")
    report = fuser.explain(path, quantize="int8", calibrate=tmp_path / "page.txt")
    found = texts(drawn[0].samples)
    assert (1, *(WORDS.index(word) + 3 for word in PAGE.split()[:31])) in found
    assert (len(found), {text[0] for text in found}, report.loss.samples) == (16, {1}, "text")


def test_arrays_are_completed_and_lose_their_padding(drawn, tmp_path):
    ids, lengths = np.arange(1, 49, dtype=np.int32).reshape(6, 8), np.array([8, 8, 5, 5, 3, 8])
    np.savez(tmp_path / "a.npz", input_ids=ids, attention_mask=np.arange(8) < lengths[:, None])
    model = export("optimum_bert")
    loss = fuser.explain(model, quantize="int4", calibrate=tmp_path / "a.npz").loss
    [held_out] = {tuple(x[:n]) for x, n in zip(ids.tolist(), lengths, strict=True)} - {
        *texts(drawn[0].samples)
    }
    assert (loss.samples, loss.rows) == ("inputs", len(held_out))
    assert all(run(model, sample) for sample in drawn[0].samples)


def test_both_decoders_of_a_pair_get_samples_from_its_encoder(drawn, tmp_path):
    folder = shutil.copytree(MODELS / "pairs" / "optimum_t5", tmp_path / "t5")
    (folder / "decoder_model_merged.onnx").unlink()
    report = fuser.explain(folder, quantize="int4")
    assert all(each.loss.samples == "self" for each in report.models if each.loss)
    for path, calibration in zip(sorted(folder.glob("*.onnx")), drawn, strict=True):
        assert run(onnx.load(path), calibration.samples[0])


def test_a_speech_decoder_begins_as_its_config_says(drawn, tmp_path):
    folder = shutil.copytree(MODELS / "pairs" / "optimum_whisper", tmp_path / "whisper")
    put(folder, {"generation_config.json": {"decoder_start_token_id": 5, "eos_token_id": 6}})
    [sound] = onnx.load(folder / "encoder_model.onnx").graph.input
    shape = [3, *(dim.dim_value for dim in sound.type.tensor_type.shape.dim[1:])]
    np.savez(tmp_path / "a.npz", input_features=np.random.default_rng(0).normal(size=shape))
    fuser.explain(folder, quantize="int4", calibrate=tmp_path / "a.npz")
    found = texts(drawn[0].samples)
    assert (len(found), {text[0] for text in found}) == (2, {5})
    assert not any(6 in text for text in found)


IDS = np.ones((2, 4), np.int64)
REFUSED = {
    "missing.txt": (None, "cannot read it"),
    "empty.txt": (b" \n", "no text"),
    "wide.txt": (PAGE.encode("utf-16"), "UTF-8"),
    "unmarked.txt": (PAGE.encode("utf-16-le"), "UTF-8"),
    "page.txt": (PAGE.encode(), "needs the model's tokenizer.json"),
    "empty.npz": (b"", "not an .npz file"),
    "none.npz": ({"input_ids": IDS[:0]}, "no samples"),
    "uneven.npz": ({"input_ids": IDS, "attention_mask": IDS[:1]}, "first axis"),
    "unknown.npz": ({"ids": IDS}, "no input is named 'ids'"),
    "masks.npz": ({"attention_mask": IDS}, "no samples of an input"),
    "beyond.npz": ({"input_ids": IDS * 10**6}, "tokens beyond"),
    "long.npz": ({"input_ids": np.ones((2, 999), np.int64)}, "cannot run it"),
    "objects.npz": ({"input_ids": IDS.astype(object)}, "could run code"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_before_any_work(drawn, tmp_path, name):
    (content, message), path = REFUSED[name], tmp_path / name
    if isinstance(content, dict):
        np.savez(path, **content)
    elif content is not None:
        path.write_bytes(content)
    with pytest.raises(FuserError, match=message):
        fuser.fuse(export("optimum_bert"), tmp_path / "out.onnx", quantize="int4", calibrate=path)
    assert not drawn
    assert {*tmp_path.iterdir()} <= {path}


def test_options_that_cannot_be_followed():
    with pytest.raises(FuserError, match="no effect without --quantize"):
        fuser.fuse(export("optimum_llama"), calibrate="self")
    with pytest.raises(FuserError, match="self needs a decoder"):
        fuser.fuse(export("optimum_bert"), quantize="int4", calibrate="self")
