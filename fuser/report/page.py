"""The report as one HTML page that needs no other file and no network.

Every string reaches the page through `tag`, which escapes all that is not already `Html`.
"""

import hashlib
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import PurePath

from fuser.operators.operator import CompositeOperator, WeightOperator
from fuser.registry import OPERATORS
from fuser.report import folders, layer_groups, phrases
from fuser.report.grouping import Weights, abridged, by_chain, by_name, by_shape, by_warning, fault_index
from fuser.report.markup import Html, dotted, labelled, plain_table, prose, section, tag
from fuser.results.report import (
    FolderReport,
    LayerReport,
    Matrix,
    Report,
    Step,
    Suggestion,
    WeightReport,
)

_LOW_BIT = {
    operator.name
    for operator in OPERATORS.values()
    if isinstance(operator, WeightOperator | CompositeOperator)
}
_FATES = {"rewritten": "repacked", "integer": "integer kernel"}
_MOST_STEPS = 36
_MOST_LAYERS = 12
_COLUMNS = (
    *("Weight", "Status", "Read by", "In", "Out", "Bits", "Block", "Zero point"),
    *("Before", "After", "Outcome"),
)
_NUMERIC = ("In", "Out", "Bits", "Block", "Before", "After")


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
    whole = folders.total(folder)
    named = [(f"model-{i}", folders.name_in(folder, model), model) for i, model in enumerate(folder.models)]
    links = [
        tag("li", tag("a", path, href=f"#{key}"), f" {phrases.headline(model)}") for key, path, model in named
    ]
    copied = tag("p", f"Copied: {', '.join(folder.copied)}", class_="muted") if folder.copied else ""
    files = [copied, *(tag("p", f"Left out, {line}", class_="muted") for line in folders.left_out(folder))]
    return [
        _header(whole, name),
        _totals(whole),
        _storage(whole),
        _loading(folders.loading(folder)),
        _remarks(replace(whole, weights=())),
        section("models", phrases.counted(len(named), "model"), [tag("ul", *links, class_="card"), *files]),
        *(
            tag("div", *_model(replace(model, library=None), path, f"{key}-"), id=key, class_="model")
            for key, path, model in named
        ),
    ]


def _model(report: Report, name: str, scope: str) -> list[str]:
    """Every id begins with `scope`, so that a page can hold several models."""
    kinds = {f"{scope}kind-{index}": weights for index, weights in enumerate(by_chain(report.weights))}
    sections = (
        ("faster", phrases.FASTER, _faster(report.suggestions)),
        ("left", "Left unfused", [_kind(*kind) for kind in kinds.items() if kind[1][0].reason]),
        ("fused", "Low-bit weights", [_kind(*kind) for kind in kinds.items() if not kind[1][0].reason]),
        ("matrices", "Still float, or inside operators", _matrices(report.matrices)),
        ("layers", "Layers", _layers(report)),
        ("operators", "Operators", _operators(report)),
        ("weights", "All weights", _weights(report, kinds, scope)),
    )
    head = (
        _header(report, name),
        _totals(report),
        _storage(report),
        _remarks(report),
        _loading(phrases.loading(report)),
    )
    return [*head, *(section(scope + key, heading, parts) for key, heading, parts in sections)]


def _digest(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _header(report: Report, name: str) -> str:
    facts = [
        f"Target {report.target}",
        phrases.accuracies(report),
        report.runtime_version and f"needs {report.runtime_version} or later",
        report.output and f"written to {report.output}",
    ]
    return tag(
        "header",
        tag("p", "onnx-fuser report", class_="eyebrow"),
        tag("h1", name),
        tag("p", phrases.headline(report), class_="headline"),
        dotted("p", facts),
    )


def _totals(report: Report) -> str:
    left = report.count("left")
    before, after = sum(report.operators_before.values()), sum(report.operators_after.values())
    reasons = ", ".join(dict.fromkeys(weight.reason.code for weight in report.weights if weight.reason))
    lossy = sum(phrases.outcome(weight) == "quantized" for weight in report.weights)
    proofs = ", ".join(filter(None, [phrases.proofs(report), f"{lossy:,} lossy" if lossy else ""]))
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


def _loading(lines: Sequence[tuple[str, str, bool]]) -> str:
    rows = (
        labelled(label, tag("code", line) if is_code else tag("p", *prose(line)))
        for label, line, is_code in lines
    )
    return tag("div", tag("b", phrases.NEEDS_LIBRARY), *rows, class_="card loading") if lines else ""


def _faster(suggestions: Sequence[Suggestion]) -> list[str]:
    rows = [(tag("code", x.options), x.workload, x.caveat) for x in suggestions]
    return plain_table(("Add", "For", "What else changes"), rows)


def _matrices(matrices: Sequence[Matrix]) -> list[str]:
    rows = [
        (tag("code", x.name), f"{len(x.members):,}", tag("code", x.tensor), phrases.size(x.bytes), x.readers)
        for x in by_shape(matrices)
    ]
    return plain_table(("Matrix", "Count", "Type", "Size", "Read by"), rows)


def _remarks(report: Report) -> str:
    labelled_lines = [
        (f"{label.capitalize()}: ", line, "warning" if label == "quantized" else "note")
        for label, line in phrases.origins(report)
    ]
    for text, weights in by_warning(report.weights):
        labelled_lines.append((f"Warning on {phrases.first_of(weights)}: ", text, "warning"))
    remarks = (tag("p", tag("b", label), line, class_=tone) for label, line, tone in labelled_lines)
    notes = (tag("p", *prose(note), class_="note") for note in report.notes)
    return tag("div", *remarks, *notes, class_="remarks")


def _fate(item: WeightReport | LayerReport) -> str:
    if isinstance(item, LayerReport):
        return "converted" if item.status == "rewritten" else item.status
    return _FATES.get(phrases.outcome(item), phrases.outcome(item))


def _badge(item: WeightReport | LayerReport) -> str:
    return tag(
        "span", _fate(item), class_=f"badge {item.status} {'quantized' * (_fate(item) == 'quantized')}"
    )


def _kind(key: str, weights: Weights) -> str:
    first = weights[0]
    facts = [*phrases.facts(weights), *first.moves]
    parts = _card_head(first, phrases.counted(len(weights), "weight"), facts)
    parts.append(_chain("Before" if first.result else "Chain", first.chain, fault_index(first)))
    if first.result:
        parts.append(_chain("After", first.result, None))
    rows = by_name(weights, _MOST_LAYERS)
    listed = [
        tag("li", tag("code", row.name), f" {phrases.matrix(row.weights[0])} ({len(row.weights):,})")
        for row in rows[:_MOST_LAYERS]
    ]
    if len(rows) > _MOST_LAYERS:
        listed.append(tag("li", f"and {phrases.counted(len(rows) - _MOST_LAYERS, 'other shape')}"))
    parts.append(labelled("Weights", tag("ul", *listed, class_="layers")))
    return tag("article", *parts, class_=f"card kind {first.status}", id=key)


def _layers(report: Report) -> list[str]:
    tallies = dotted("p", (f"{kind}: {tally}" for kind, tally in layer_groups.tallies(report)))
    cards: list[str] = []
    for group in layer_groups.groups(report.layers):
        first = group[0]
        code = first.reason.code if first.reason else ""
        facts = [code, first.description, layer_groups.outcome(group), phrases.proof(first)]
        parts = _card_head(first, layer_groups.counted(group), facts)
        parts.append(labelled("Nodes", tag("code", layer_groups.names(group))))
        cards.append(tag("article", *parts, class_=f"card kind {first.status}"))
    return [tallies, *cards] if cards else []


def _card_head(first: WeightReport | LayerReport, title: str, facts: Sequence[str]) -> list[str]:
    parts: list[str] = [tag("h3", _badge(first), title, dotted("span", facts))]
    if reason := first.reason:
        parts.append(tag("p", reason.message, class_="why"))
        parts.append(tag("p", tag("b", "At fault: "), tag("code", reason.node)))
        parts.append(tag("p", tag("b", "What to do: "), *prose(reason.advice)) if reason.advice else "")
    return parts


def _chain(label: str, steps: Sequence[Step], fault: int | None) -> str:
    boxes = []
    for entry in abridged(steps, fault, _MOST_STEPS):
        if isinstance(entry, int):
            boxes.append(tag("div", tag("b", f"{entry:,} more"), tag("code", "..."), class_="step gap"))
            continue
        step, at_fault = entry
        fused = step.op in _LOW_BIT
        role = (
            "fault"
            if at_fault
            else "stored"
            if step.op in ("Initializer", "Input")
            else "packed"
            if fused
            else ""
        )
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
    controls = tag(
        "div",
        tag(
            "input",
            type="search",
            id=f"{scope}filter",
            placeholder="Filter weights",
            aria_label="Filter weights",
        ),
        tag(
            "select",
            tag("option", "Any status", value=""),
            *(tag("option", status) for status in statuses),
            id=f"{scope}status",
            aria_label="Status",
        ),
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
