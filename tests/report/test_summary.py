"""The summary fits a screen, keeps its warnings, and gives the loss and one next step."""

import re
from dataclasses import replace
from itertools import product

import pytest

from fuser.report.advice import next_step
from fuser.report.explanation import render_explanation
from fuser.report.summary import render_summary
from fuser.results.report import Caution, FolderReport, LayerReport, Loss, Reason, Suggestion
from fuser.results.runs import Distance, Tolerance, Verification
from tests.report import samples
from tests.report.test_files import Page, written
from tests.report.test_terminal import shown, words

PASSED = Verification(True, "the output matches", (), Tolerance(0, 0, "exact", "float32"), ())
WORDS = ["".join(letters) for letters in product("abcdef", repeat=2)]
FAST = ("--target fuser", "--quantize int8", "--accuracy int8", "--shared-cache")


def rows(renderable):
    """As a terminal of 80 columns wraps them."""
    return sum(max(-(-len(line) // 80), 1) for line in shown(renderable, crop=False).splitlines())


def crowded(name, depth):
    """A model with many reasons and notes, in a folder whose path is `depth` long."""
    refused = [samples.left(samples.fused(word * 20, 64, 8)) for word in WORDS]
    refused = [replace(x, reason=replace(x.reason, message=f"{x.name} is odd " * 3)) for x in refused]
    warned = [replace(samples.fused(x, 64, 8), warnings=(f"Div {x!r} truncates",)) for x in WORDS]
    layers = [LayerReport("norm", x, "left", reason=Reason("axes", x, f"{x} is odd", "")) for x in WORDS]
    notes = [f"{option} left {x} out " * 5 for x in WORDS for option in ("--fast", "--quantize", "it")]
    home = "o" * depth
    return replace(
        samples.calibrated(),
        source=f"in/{name}.onnx",
        output=f"{home}/{name}.onnx",
        weights=(*samples.calibrated().weights, *refused, *warned),
        layers=tuple(layers),
        notes=(*notes, Caution(f"the input {name!r} is new, and must be fed")),
        library="/a/" + "long/" * 30 + "libonnx_fuser.so",
        shared_cache=True,
        fast=FAST,
    )


@pytest.mark.parametrize(("count", "depth"), [(1, 3), (4, 3), (6, 200), (30, 60)])
def test_any_folder_fits_a_screen_with_its_warnings(count, depth):
    models = tuple(crowded(name, depth) for name in WORDS[:count])
    folder = FolderReport("in", "o" * depth, models, tuple(WORDS), (*WORDS, Caution("no tokenizer")))
    summary = render_summary(folder, dict.fromkeys(WORDS, PASSED))
    assert rows(summary) < 30
    text = words(summary)
    for part in ("truncates", "must be fed", "no tokenizer", "KL 0.039", "passed", "Wrote", "Next:"):
        assert text.count(part) == 1
    assert re.search(r"\d+ more notes and \d+ more reasons", text)


def test_warnings_outrank_the_screen():
    report = samples.report(notes=tuple(Caution(f"{word} is wrong") for word in WORDS))
    assert all(f"{word} is wrong" in words(render_summary(report)) for word in WORDS)


def test_notes_that_are_left_out_are_counted():
    notes = (
        "--fast leaves out --skip-padding",
        "--quantize left 2 weights float",
        "renamed a node",
        "and more",
    )
    text = words(render_summary(samples.report(notes=notes)))
    assert [note in text for note in notes] == [True, True, False, False]
    assert "2 more notes" in text


def test_the_worst_check_is_the_verdict():
    unsure = replace(PASSED, passed=False, inconclusive=True, summary="the output is constant")
    text = words(render_summary(samples.report(), {"a": PASSED, "b": unsure}))
    assert "inconclusive" in text and "the output is constant" in text and "passed" not in text


def test_the_loss_and_the_mix_of_widths():
    text = shown(render_summary(samples.calibrated()))
    assert "5.5 bits a weight: 2 at 3 bits, 1 at 5, 1 at 6, 1 at 8\n" in text
    assert "small: KL 0.039, top-1 91%, on 2,048 tokens of its own text\n" in text
    assert "picks the float model's token" in text


def test_a_folder_gives_its_worst_loss():
    loss = Loss("made-up", 64, (Distance("pooled", cosine=0.9999), Distance("states", cosine=0.9)))
    models = samples.calibrated(source="in/a.onnx"), samples.calibrated(source="in/b.onnx", loss=loss)
    text = words(render_summary(FolderReport("in", None, models)))
    assert "large: cosine 0.90000, on 64 rows of made-up inputs in b.onnx" in text


def test_shares_of_the_loss_come_worst_first(tmp_path):
    report = samples.calibrated()
    text = words(render_explanation(report)).partition("Shares of the loss")[2]
    names = ["/mlp/MatMul", "d", "c", "b", "a"]
    assert re.findall(r"(\S+) 64 x 8 (\d) (\d+)\.0%", text) == list(
        zip(names, "86533", ("40", "30", "15", "10", "5"), strict=True)
    )
    page = Page(written(report, tmp_path / "report.html")).text.partition("Shares of the loss")[2]
    assert page.index("/mlp/MatMul840.0%") < page.index("a35.0%")


def offering(*options):
    return tuple(Suggestion(each, None, "every run", "a price") for each in options)


def in_a_folder(report, *copied):
    return FolderReport("in", "out", (replace(report, output="out/m.onnx"),), copied)


INT8 = samples.calibrated(bits=None, quantize="int8", library="lib.so", output="m.onnx", shared_cache=True)
LARGE = Loss("self", 9, (Distance("logits", 0.5, 0.6),))


@pytest.mark.parametrize(
    ("report", "action"),
    [
        (samples.report(suggestions=offering("--target fuser", "--quantize int8")), "add --fast"),
        (samples.report(suggestions=offering("--target fuser")), "add --target fuser"),
        (
            samples.report(suggestions=offering("--accuracy int8", "--freeze-initializers")),
            "add --freeze-initializers",
        ),
        (samples.calibrated(calibration=None, fast=FAST), "add --calibrate FILE"),
        (samples.calibrated(suggestions=offering("--accuracy int8")), "add --fast"),
        (samples.calibrated(loss=LARGE), "try --bits 6.5"),
        (
            samples.calibrated(fast=FAST, suggestions=offering("--target fuser", "--last-logits")),
            "add --last-logits",
        ),
        (replace(INT8, fast=FAST), "try --bits 5.3"),
        (INT8, "try --bits 5.3 in place of --quantize int8"),
        (in_a_folder(INT8, "config.json", "tokenizer.json"), "add --genai"),
        (
            in_a_folder(
                samples.report(fast=FAST, suggestions=offering("--cache-type float16")), "genai_config.json"
            ),
            "add --genai",
        ),
        (samples.calibrated(output="m.onnx"), "time it with onnx-fuser bench"),
        (samples.report(), "give an output after the input"),
    ],
)
def test_the_next_step(report, action):
    assert next_step(report).action == action


def test_a_float_model_is_told_so():
    text = words(render_summary(samples.report(suggestions=offering("--quantize int8 --accuracy int8"))))
    assert "Fusing alone gains little on a float model" in text


@pytest.mark.parametrize(
    ("report", "ways"),
    [
        (samples.report(output="m.onnx"), ['onnxruntime.InferenceSession("m.onnx")']),
        (INT8, ['fuser.session("m.onnx")', "bind one buffer"]),
        (in_a_folder(INT8, "genai_config.json"), ['Model("out")', "examples/generate_with_genai.py"]),
        (in_a_folder(INT8, "genai_config.json", "audio_processor_config.json"), ["transcribe_with_genai.py"]),
    ],
)
def test_how_to_run_it(report, ways):
    assert all(way in words(render_summary(report)) for way in ways)
