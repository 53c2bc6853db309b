"""The report as one HTML page that needs no other file and no network.

Every string reaches the page through `tag`, which escapes all that is not already `Html`.
"""

import hashlib
import re
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from html import escape
from importlib.resources import files
from pathlib import PurePath

from fuser.operators.operator import CompositeOperator, WeightOperator
from fuser.registry import OPERATORS
from fuser.report import grouping, phrases
from fuser.report.grouping import Weights, common_name
from fuser.report.phrases import printable
from fuser.results.report import FolderReport, LayerReport, Report, Step, WeightReport

_STEP_CLASSES = {"Initializer": "stored", "Input": "stored"} | {
    each.name: "packed" for each in OPERATORS.values() if isinstance(each, WeightOperator | CompositeOperator)
}
_FATES = {"rewritten": "repacked", "integer": "integer kernel"}
_MOST_STEPS = 36
_MOST_LAYERS = 12
_COLUMNS = (
    *("Weight", "Status", "Read by", "In", "Out", "Bits", "Block", "Zero point"),
    *("Before", "After", "Outcome"),
)
_NUMERIC = ("In", "Out", "Bits", "Block", "Before", "After")


class Html(str):
    """Markup, as opposed to text."""


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    """An element. In an attribute's name, `_` is `-`, and a last `_` is dropped."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(printable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    inner = "".join(child if isinstance(child, Html) else escape(printable(child)) for child in children)
    return Html(f"<{name}{spelled}>" if name in ("meta", "input") else f"<{name}{spelled}>{inner}</{name}>")


def section(key: str, heading: str, parts: Sequence[str]) -> str:
    return tag("section", tag("h2", heading), *parts, id=key) if parts else ""


def plain_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    head = tag("thead", tag("tr", *(tag("th", heading, scope="col") for heading in headings)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return [tag("div", tag("table", head, body), class_="card scroll")] if rows else []


def prose(sentence: str) -> list[str]:
    """Options are set apart, or a line would break after their dashes."""
    parts = re.split(r"(?<!\S)(--[a-z][a-z-]{1,30})", sentence)
    return [tag("code", part, class_="option") if index % 2 else part for index, part in enumerate(parts)]


def labelled(label: str, content: str) -> str:
    return tag("div", tag("span", label, class_="eyebrow"), content, class_="labelled")


def dotted(name: str, facts: Iterable[str | None]) -> str:
    """Muted facts with dots between them. Empty ones are dropped."""
    return tag(name, " \N{MIDDLE DOT} ".join(filter(None, facts)), class_="muted")


def report_html(report: Report | FolderReport) -> str:
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    # The browser is told to run these two texts and to load nothing, whatever a name holds.
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    name = PurePath(report.source).name if report.source else "Model in memory"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name} - onnx-fuser"),
        tag("style", Html(style)),
    )
    parts = _model(report, name, "") if isinstance(report, Report) else _folder(report, name)
    body = tag("body", tag("main", *parts), tag("script", Html(script)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _folder(folder: FolderReport, name: str) -> list[str]:
    whole = grouping.total(folder)
    named = [(f"model-{i}", phrases.name_in(folder, model), model) for i, model in enumerate(folder.models)]
    links = [
        tag("li", tag("a", path, href=f"#{key}"), f" {phrases.headline(model)}") for key, path, model in named
    ]
    copied = tag("p", f"Copied: {', '.join(folder.copied)}", class_="muted") if folder.copied else ""
    files = [copied, *(tag("p", f"Left out, {line}", class_="muted") for line in phrases.left_out(folder))]
    return [
        *_overview(whole, name),
        _loading(folder),
        _remarks(replace(whole, weights=())),
        section("models", phrases.counted(len(named), "model"), [tag("ul", *links, class_="card"), *files]),
        *(
            tag("div", *_model(replace(model, library=None), path, f"{key}-"), id=key, class_="model")
            for key, path, model in named
        ),
    ]


def _model(report: Report, name: str, scope: str) -> list[str]:
    """Every id begins with `scope`, so that a page can hold several models."""
    kinds = {
        f"{scope}kind-{index}": weights for index, weights in enumerate(grouping.by_chain(report.weights))
    }
    faster = [(tag("code", x.options), x.workload, x.caveat) for x in report.suggestions]
    sections = (
        ("faster", phrases.FASTER, plain_table(("Add", "For", "What else changes"), faster)),
        ("left", "Left unfused", [_kind(*kind) for kind in kinds.items() if kind[1][0].reason]),
        ("fused", "Low-bit weights", [_kind(*kind) for kind in kinds.items() if not kind[1][0].reason]),
        ("matrices", "Still float, or inside operators", _matrices(report)),
        ("layers", "Layers", _layers(report)),
        ("operators", "Operators", _operators(report)),
        ("weights", "All weights", _weights(report, kinds, scope)),
    )
    head = [*_overview(report, name), _remarks(report), _loading(report)]
    return [*head, *(section(scope + key, heading, parts) for key, heading, parts in sections)]


def _digest(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _overview(report: Report, name: str) -> list[str]:
    facts = [
        f"Target {report.target}",
        phrases.accuracies(report),
        report.runtime_version and f"needs {report.runtime_version} or later",
        report.output and f"written to {report.output}",
    ]
    eyebrow = tag("p", "onnx-fuser report", class_="eyebrow")
    headline = tag("p", phrases.headline(report), class_="headline")
    header = tag("header", eyebrow, tag("h1", name), headline, dotted("p", facts))
    return [header, _totals(report), _storage(report)]


def _totals(report: Report) -> str:
    left = report.count("left")
    before, after = sum(report.operators_before.values()), sum(report.operators_after.values())
    reasons = ", ".join(dict.fromkeys(weight.reason.code for weight in report.weights if weight.reason))
    lossy = sum(phrases.outcome(weight) == "quantized" for weight in report.weights)
    proofs = phrases.listed(phrases.proofs(report), f"{lossy:,} lossy" if lossy else "")
    tiles = [
        ("Weights on low-bit kernels", f"{len(report.weights) - left:,}", proofs, "good"),
        ("Weights left unfused", f"{left:,}", reasons, "bad" if left else ""),
        ("Nodes", f"{after:,}", f"from {before:,}", ""),
        ("Stored tensors", phrases.size(report.bytes_after), f"from {phrases.size(report.bytes_before)}", ""),
    ]
    return tag(
        "div",
        *(
            tag("div", tag("span", label), tag("b", value), tag("small", detail), class_=f"card {tone}")
            for label, value, detail, tone in tiles
        ),
        class_="totals",
    )


def _storage(report: Report) -> str:
    """A bar of the bytes by kind. It is drawn in SVG, since the page's policy forbids inline styles."""
    shares, start, bars = phrases.shares(report), 0.0, []
    for key, count, _ in shares:
        width = 100 * count / max(report.bytes_after, 1)
        bars.append(tag("rect", x=f"{start:.2f}%", width=f"{width:.2f}%", height="100%", class_=key))
        start += width
    legend = tag("ul", *(tag("li", words, class_=key) for key, _, words in shares))
    return tag("div", tag("svg", *bars, aria_hidden="true"), legend, class_="card storage") if shares else ""


def _loading(report: Report | FolderReport) -> str:
    lines = phrases.loading(report)
    rows = (
        labelled(label, tag("code", line) if is_code else tag("p", *prose(line)))
        for label, line, is_code in lines
    )
    return tag("div", tag("b", phrases.NEEDS_LIBRARY), *rows, class_="card loading") if lines else ""


def _matrices(report: Report) -> list[str]:
    cells = map(phrases.matrix_cells, grouping.by_shape(report.matrices))
    rows = [(tag("code", name), count, tag("code", tensor), *rest) for name, count, tensor, *rest in cells]
    return plain_table(("Matrix", "Count", "Type", "Size", "Read by"), rows)


def _remarks(report: Report) -> str:
    labelled_lines = [
        (f"{label.capitalize()}: ", line, "warning" if label == "quantized" else "note")
        for label, line in phrases.origins(report)
    ]
    for text, weights in grouping.by_warning(report.weights):
        labelled_lines.append((f"Warning on {phrases.first_of(weights)}: ", text, "warning"))
    remarks = (tag("p", tag("b", label), line, class_=tone) for label, line, tone in labelled_lines)
    notes = (tag("p", *prose(note), class_="note") for note in report.notes)
    return tag("div", *remarks, *notes, class_="remarks")


def _fate(item: WeightReport | LayerReport) -> str:
    if isinstance(item, LayerReport):
        return "converted" if item.status == "rewritten" else item.status
    return _FATES.get(phrases.outcome(item), phrases.outcome(item))


def _badge(item: WeightReport | LayerReport) -> str:
    fate = _fate(item)
    return tag("span", fate, class_=f"badge {item.status} {'quantized' * (fate == 'quantized')}")


def _kind(key: str, weights: Weights) -> str:
    first = weights[0]
    facts = [*phrases.facts(weights), *first.moves]
    parts = _card_head(first, phrases.counted(len(weights), "weight"), facts)
    parts.append(_chain("Before" if first.result else "Chain", first.chain, grouping.fault_index(first)))
    if first.result:
        parts.append(_chain("After", first.result, None))
    rows = grouping.by_name(weights, _MOST_LAYERS)
    listed = [
        tag("li", tag("code", common_name(row)), f" {phrases.matrix(row[0])} ({len(row):,})")
        for row in rows[:_MOST_LAYERS]
    ]
    if len(rows) > _MOST_LAYERS:
        listed.append(tag("li", f"and {phrases.counted(len(rows) - _MOST_LAYERS, 'other shape')}"))
    parts.append(labelled("Weights", tag("ul", *listed, class_="layers")))
    return tag("article", *parts, class_=f"card kind {first.status}", id=key)


def _layers(report: Report) -> list[str]:
    tallies = dotted("p", (f"{kind}: {tally}" for kind, tally in phrases.layer_tallies(report)))
    cards: list[str] = []
    for count, group in phrases.layer_groups(report.layers):
        first = group[0]
        code = first.reason.code if first.reason else ""
        facts = [code, first.description, phrases.replacement(first), phrases.proof(first)]
        parts = _card_head(first, count, facts)
        parts.append(labelled("Nodes", tag("code", common_name(group))))
        cards.append(tag("article", *parts, class_=f"card kind {first.status}"))
    return [tallies, *cards] if cards or report.skipped else []


def _card_head(first: WeightReport | LayerReport, title: str, facts: Sequence[str]) -> list[str]:
    parts: list[str] = [tag("h3", _badge(first), title, dotted("span", facts))]
    if reason := first.reason:
        parts.append(tag("p", reason.message, class_="why"))
        parts.append(tag("p", tag("b", "At fault: "), tag("code", reason.node)))
        parts.append(tag("p", tag("b", "What to do: "), *prose(reason.advice)) if reason.advice else "")
    return parts


def _chain(label: str, steps: Sequence[Step], fault: int | None) -> str:
    boxes = []
    for entry in grouping.abridged(steps, fault, _MOST_STEPS):
        if isinstance(entry, int):
            boxes.append(tag("div", tag("b", f"{entry:,} more"), tag("code", "..."), class_="step gap"))
            continue
        step, at_fault = entry
        role = "fault" if at_fault else _STEP_CLASSES.get(step.op, "")
        caption = tag("b", step.op, tag("i", "at fault") if at_fault else "")
        tensor = tag("code", (step.dtype or "").lower() + phrases.dimensions(step) or "?")
        boxes.append(tag("div", caption, tensor, class_=f"step {role}", title=step.name))
    return labelled(label, tag("ol", *(tag("li", box) for box in boxes), class_="chain"))


def _operators(report: Report) -> list[str]:
    changes = [
        tag(
            "li",
            tag("span", op),
            tag("span", f"{before:,} \N{RIGHTWARDS ARROW} ", tag("b", f"{after:,}")),
            class_="more" if after > before else "fewer",
        )
        for op, before, after in phrases.operator_changes(report)
    ]
    return [tag("ul", *changes, class_="card operators")] if changes else []


def _weights(report: Report, kinds: Mapping[str, Weights], scope: str) -> list[str]:
    if not report.weights:
        return []
    kind_of = {id(weight): key for key, weights in kinds.items() for weight in weights}
    ordered = sorted(report.weights, key=lambda weight: weight.status != "left")
    statuses = dict.fromkeys(map(_fate, ordered))
    options = tag("option", "Any status", value=""), *(tag("option", status) for status in statuses)
    hint = "Filter weights"
    controls = tag(
        "div",
        tag("input", type="search", id=f"{scope}filter", placeholder=hint, aria_label=hint),
        tag("select", *options, id=f"{scope}status", aria_label="Status"),
        tag("output", phrases.counted(len(ordered), "weight"), id=f"{scope}shown", class_="muted"),
        class_="controls",
    )
    headings = (
        tag("th", tag("button", column), scope="col", class_="number" if column in _NUMERIC else None)
        for column in _COLUMNS
    )
    rows = (_row(weight, kind_of[id(weight)]) for weight in ordered)
    table = tag("table", tag("thead", tag("tr", *headings)), tag("tbody", *rows), class_="weights")
    return [controls, tag("div", table, class_="card scroll")]


def _row(weight: WeightReport, kind: str) -> str:
    def number(value: int | None, shown: str = "") -> str:
        return tag("td", shown or ("" if value is None else str(value)), class_="number", data_value=value)

    outcome = weight.reason.code if weight.reason else phrases.proof(weight) or "unchanged"
    return tag(
        "tr",
        tag("td", tag("code", weight.name)),
        tag("td", _badge(weight)),
        tag("td", weight.consumer, title=weight.node),
        *map(number, (weight.k, weight.n, weight.bits, weight.block_size)),
        tag("td", weight.zero_point or ""),
        *(number(count, phrases.size(count)) for count in (weight.bytes_before, weight.bytes_after)),
        tag("td", tag("a", outcome, href=f"#{kind}", title=weight.reason and weight.reason.message)),
        data_status=_fate(weight),
    )
