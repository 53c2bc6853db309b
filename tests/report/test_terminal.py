import io
import re
from dataclasses import replace

import pytest
from rich.console import Console

from fuser.report.explanation import render_explanation
from fuser.report.phrases import printable, size
from fuser.report.summary import render_summary
from fuser.results.report import Reason, WeightReport
from tests.report import samples

both_forms = pytest.mark.parametrize("render", [render_summary, render_explanation])


def shown(renderable, width=80, crop=True):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(renderable, crop=crop)
    return console.file.getvalue()


def words(renderable):
    return " ".join(shown(renderable).split())


def test_the_summary_gives_totals_and_what_was_left():
    report = replace(samples.llama(refused=(3, 30)), output="out.onnx", notes=("a note",), bytes_after=10**9)
    text = words(render_summary(report))
    for expected in (
        "Fused 223 of 225 low-bit weights",
        "onnxruntime, float activations; needs onnxruntime 1.24",
        "223 bit-exact",
        "4.23 GB -> 1 GB",
        "2 weights (non-linear)",
        "model.layers.3.mlp.down_proj.weight/Tanh",
        "Apply the step before quantizing.",
        "Wrote out.onnx",
    ):
        assert expected in text
    text = words(render_explanation(report))
    for expected in ("MatMulNBits 0 -> 223", "DequantizeLinear 225 -> 2", "note a note"):
        assert expected in text


def test_32_layers_fit_on_one_screen():
    text = shown(render_explanation(samples.llama()))
    assert len(text.partition("Nodes")[0].splitlines()) < 30
    assert "4-bit, block 32, integer zero point, bit-exact" in text
    assert "uint8[4096,2048] -> BitwiseAnd" in text
    assert "MatMul [batch,?,4096]" in text
    assert re.search(r"model\.layers\.\*\.mlp\.down_proj\.weight +32 +11008 x 4096 +924 MB", text)
    assert re.search(r"lm_head\.weight +1 +4096 x 32000", text)


def test_refusals_come_first_with_the_fault_marked():
    text = words(render_explanation(samples.llama(refused=(31,))))
    assert (
        text.index("Left 1 weight unfused: non-linear")
        < text.index("Tanh (at fault)")
        < text.index("Fused 224 weights")
    )


def test_a_long_chain_keeps_its_ends_and_its_fault():
    weight = samples.left(samples.fused("w", 64, 8), before=2500)
    text = words(render_explanation(samples.report(weight)))
    assert re.search(r"uint8\[8,32\] .* more\) -> Tanh \(at fault\) .* more\) .* -> MatMul", text)
    chain = text[text.index("chain") : text.index("why")]
    hidden = [int(count.replace(",", "")) for count in re.findall(r"\(([\d,]+) more\)", chain)]
    assert chain.count("->") + 1 - len(hidden) + sum(hidden) == len(weight.chain)


def test_unrelated_names_and_many_shapes_stay_short():
    weights = [samples.fused(f"{'abcdefghij'[i % 10]}_{i}", 64, 8 + i % 40) for i in range(400)]
    text = shown(render_explanation(samples.report(*weights)))
    assert len(text.partition("Nodes")[0].splitlines()) < 30
    assert re.search(r"other shapes .* 280", text)


def test_block_sizes_that_differ_get_a_column():
    weight = samples.fused("w", 64, 8)
    text = words(render_explanation(samples.report(weight, replace(weight, name="v", block_size=16))))
    assert "block w 1 64 x 8 328 B 32 v 1 64 x 8 328 B 16" in text


def test_a_long_ending_that_all_names_share_is_given_once():
    ending = ".parametrizations.weight.original0"
    weights = [replace(weight, name=weight.name + ending) for weight in samples.llama().weights]
    text = shown(render_explanation(samples.report(*weights)))
    assert text.count(ending) == 1
    assert re.search(r"model\.layers\.\*\.self_attn\.q_proj +32 ", text)


def test_different_causes_are_not_merged():
    first = samples.left(samples.fused("w", 64, 8))
    second = replace(first, reason=replace(first.reason, message="Something else is wrong"))
    for render in (render_summary, render_explanation):
        assert words(render(samples.report(first, second))).lower().count("left 1 weight") == 2


@both_forms
def test_a_warning_on_every_layer_is_given_once(render):
    weights = [replace(samples.fused(f"w{i}", 64, 8), warnings=(f"Div {i} truncates",)) for i in range(5)]
    text = words(render(samples.report(*weights)))
    assert text.count("truncates") == 1
    assert ("5 weights" if render is render_summary else "w0 and 4 more") in text


@both_forms
def test_names_stay_text(render):
    text = shown(render(samples.hostile()), width=1000)
    assert printable(samples.HOSTILE) in text
    assert "[bold red]x[/] :smile: \\x1b[2J\\x9b\\u202e\\n" in text
    assert text.replace("\n", "").isprintable()


@both_forms
@pytest.mark.parametrize("width", [60, 80, 120])
def test_nothing_is_wider_than_the_terminal_or_cut_short(render, width):
    text = shown(render(samples.report(samples.left(samples.fused("名前" * 60, 4096, 4096)))), width)
    assert max(len(line) + line.count("名") + line.count("前") for line in text.splitlines()) <= width
    assert "…" not in text


@both_forms
def test_reports_with_little_in_them(render):
    assert "nothing to fuse" in shown(render(samples.report()))
    bare = WeightReport("w", "", "MatMul", "left", (), reason=Reason("too-large", "", "Too large", ""))
    text = words(render(samples.report(bare, WeightReport("v", "", "MatMulNBits", "kept", ()))))
    assert "Fused 0 of 1 low-bit weight; 1 low-bit weight needed no change" in text
    assert "None" not in text


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 B"), (999, "999 B"), (1536, "1.54 kB"), (999_999, "1 MB"), (2**42, "4,398 GB")]
)
def test_sizes(count, text):
    assert size(count) == text


def test_other_scripts_are_left_alone():
    assert printable("層 é poids") == "層 é poids"
