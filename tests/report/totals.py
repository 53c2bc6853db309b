"""Reads the figures back from the text and the page, and adds them up."""

import html
import re

from fuser.report import grouping
from fuser.report.explanation import render_explanation
from fuser.report.page import report_html
from fuser.report.summary import render_summary
from fuser.report.terminal import as_text
from fuser.results.report import FolderReport

WIDE = 1000


def added(pattern, text):
    return sum(int(count.replace(",", "")) for count in re.findall(pattern, text, re.MULTILINE))


def in_all(text):
    """Of a list such as `3 bit-exact, 2 lossy`."""
    return added(r"(?:^|, |; |fused |kept |left )(\d[\d,]*)(?= |;|$)", text)


def in_the_headline(line):
    """`Fused 2 of 3 low-bit weights` is about three."""
    return added(r"(\d[\d,]*) (?:low-bit |float )?weights?\b", line)


def labelled(label, text):
    return "".join(re.findall(rf"^  {label} +(.*)", text, re.MULTILINE)[:1])


def assert_totals_add_up(report):
    _assert_the_summary_adds_up(report)
    for model in grouping.models(report):
        _assert_the_explanation_adds_up(model)
        _assert_the_page_adds_up(model)
    if isinstance(report, FolderReport):
        page = report_html(report)
        _assert_the_tiles_add_up(grouping.total(report), page)
        table = re.search(r'<section id="models">.*?</table>', page)[0]
        *rows, last = re.findall(r'<td class="number">([\d,]+)</td><td class="number">([\d,]+)</td>', table)
        assert [sum(map(int, column)) for column in zip(*rows, strict=True)] == list(map(int, last))


def _assert_the_summary_adds_up(report):
    whole, text = grouping.total(report), as_text(render_summary(report), WIDE)
    assert in_the_headline(text.splitlines()[0]) == len(whole.weights)
    assert in_all(labelled("layers", text)) == len(whole.layers)
    if mix := labelled("widths", text).partition(": ")[2]:
        assert in_all(mix) == added(r"uantized (\d[\d,]*)", text.splitlines()[0])


def _assert_the_explanation_adds_up(model):
    text, count = as_text(render_explanation(model), WIDE), len(model.weights)
    kinds = [part for part in text.split("\n\n")[1:] if re.match(r"\w+ [\d,]+ weights?\b", part)]
    for kind in kinds:
        rows = kind.partition(" count ")[2]
        assert added(r"^  .*?  +([\d,]+)(?:  +(?:\d+ x|\?)|$)", rows) == added(r"\A\w+ ([\d,]+)", kind)
    assert sum(added(r"\A\w+ ([\d,]+)", kind) for kind in kinds) == count
    assert in_all(labelled("weights", text.split("\n\n")[0])) == count - model.count("left")


def _assert_the_tiles_add_up(whole, page):
    totals = re.search(r'<div class="totals">.*?</div></div>', page)[0]
    tiles = re.findall(r"<span>(Weights|Layers)[^<]*</span><b>([\d,]+)</b><small>([^<]*)", totals)
    assert all(in_all(total) == in_all(parts) for _, total, parts in tiles)
    for kind, items in (("Weights", whole.weights), ("Layers", whole.layers)):
        assert sum(in_all(total) for label, total, _ in tiles if label == kind) == len(items)
    assert in_the_headline(re.search(r'class="headline">([^<]*)', page)[1]) == len(whole.weights)


def _assert_the_page_adds_up(model):
    page = report_html(model)
    _assert_the_tiles_add_up(model, page)
    cards = re.findall(r"<article.*?</article>", page)
    counts = [added(r"<h3><span[^>]*>[^<]*</span>([\d,]+) ", card) for card in cards]
    assert sum(counts) == len(model.weights) + len(model.layers)
    for card, count in zip(cards, counts, strict=True):
        assert ' id="' not in card or added(r"\(([\d,]+)\)</li>", card) == count
    assert page.count("<tr data-status") == len(model.weights)
    if operators := html.unescape(
        re.sub("</?b>", "", "".join(re.findall(r'card operators">.*?</ul>', page)))
    ):
        assert added(r"([\d,]+) →", operators) == sum(model.operators_before.values())
        assert added(r"→ ([\d,]+)", operators) == sum(model.operators_after.values())
