"""The report as one HTML page that needs no other file and no network.

Every string reaches the page through `tag`, which escapes all that is not already `Html`.
"""

import hashlib
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from pathlib import PurePath

from fuser.operators.operator import CompositeOperator, WeightOperator
from fuser.registry import OPERATORS
from fuser.report import advice, grouping, loss, phrases
from fuser.report.grouping import Weights, common_name
from fuser.report.phrases import printable
from fuser.results.report import Caution, FolderReport, LayerReport, Report, Step, WeightReport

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
_NUMERIC = (
    "In",
    "Out",
    "Bits",
    "Block",
    "Before",
    "After",
    "Count",
    "Size",
    "Share",
    "Weights",
    "Layers",
    "Loss",
)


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


def plain_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], total: Sequence[str] = ()
) -> list[str]:
    kinds = ["number" if heading in _NUMERIC else None for heading in headings]

    def row(name: str, cells: Sequence[str]) -> str:
        return tag("tr", *(tag(name, cell, class_=kind) for cell, kind in zip(cells, kinds, strict=True)))

    parts = [tag("thead", row("th", headings)), tag("tbody", *(row("td", cells) for cells in rows))]
    parts += [tag("tfoot", row("td", total))] if total and len(rows) > 1 else []
    return [tag("div", tag("table", *parts), class_="card scroll")] if rows else []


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
    parts = (
        [*_overview(report, name), *_steps(report), *_model(report, "")]
        if isinstance(report, Report)
        else _folder(report, name)
    )
    body = tag("body", tag("main", *parts), tag("script", Html(script)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _folder(folder: FolderReport, name: str) -> list[str]:
    named = [(f"model-{i}", phrases.name_in(folder, model), model) for i, model in enumerate(folder.models)]
    rows = [(tag("a", path, href=f"#{key}"), *_model_cells(model)) for key, path, model in named]
    headings = "Model", "Weights", "Layers", "Before", "After", "Loss"
    table = plain_table(headings, rows, ("In all", *_model_cells(grouping.total(folder))))
    copied = tag("p", f"Copied: {', '.join(folder.copied)}", class_="muted") if folder.copied else ""
    files = [copied, *(tag("p", f"Left out, {line}", class_="muted") for line in phrases.left_out(folder))]
    is_one = len(named) == 1
    return [
        *_overview(folder, name),
        *_steps(folder),
        section("models", phrases.counted(len(named), "model"), [*table, *files]),
        *(
            tag(
                "div",
                *([] if is_one else _overview(x, path, "")),
                *_model(x, f"{key}-"),
                id=key,
                class_="model",
            )
            for key, path, x in named
        ),
    ]


def _model_cells(model: Report) -> tuple[str, ...]:
    found = loss.worst(model)
    sizes = map(phrases.size, (model.bytes_before, model.bytes_after))
    return (
        f"{len(model.weights):,}",
        f"{len(model.layers):,}",
        *sizes,
        loss.figures(found[2]) if found else "",
    )


def _model(report: Report, scope: str) -> list[str]:
    """Every id begins with `scope`, so that a page can hold several models."""
    kinds = {
        f"{scope}kind-{index}": weights for index, weights in enumerate(grouping.by_chain(report.weights))
    }
    faster = [(tag("code", x.options), x.workload, x.caveat) for x in report.suggestions]
    sections = (
        ("faster", phrases.FASTER, plain_table(("Add", "For", "What else changes"), faster)),
        ("left", "Left unfused", [_kind(*kind) for kind in kinds.items() if kind[1][0].reason]),
        ("shares", phrases.SHARES, _shares(report)),
        ("fused", "Low-bit weights", [_kind(*kind) for kind in kinds.items() if not kind[1][0].reason]),
        ("matrices", "Still float, or inside operators", _matrices(report)),
        ("layers", "Layers", _layers(report)),
        ("operators", "Operators", _operators(report)),
        ("weights", "All weights", _weights(report, kinds, scope)),
    )
    return [section(scope + key, heading, parts) for key, heading, parts in sections]


def _digest(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _overview(report: Report | FolderReport, name: str, eyebrow: str = "onnx-fuser report") -> list[str]:
    whole = grouping.total(report)
    facts = [
        f"Target {phrases.target(whole)}",
        report.output and f"written to {report.output}",
    ]
    headline = tag("p", phrases.headline(whole), class_="headline")
    header = tag("header", tag("p", eyebrow, class_="eyebrow"), tag("h1", name), headline, dotted("p", facts))
    return [header, _totals(report, whole), _storage(whole), _remarks(report, whole)]


def _totals(report: Report | FolderReport, whole: Report) -> str:
    left = Counter(
        weight.reason.code for weight in whole.weights if weight.status == "left" and weight.reason
    )
    reasons = ", ".join(f"{count:,} {code}" for code, count in left.most_common())
    layers = Counter(map(_fate, whole.layers))
    fates = ", ".join(f"{count:,} {fate}" for fate, count in layers.most_common())
    before, after = sum(whole.operators_before.values()), sum(whole.operators_after.values())
    tiles = []
    if count := len(whole.weights) - whole.count("left"):
        tiles.append(("Weights in low bits", f"{count:,}", phrases.proofs(whole), "good"))
    if count := whole.count("left"):
        tiles.append(("Weights left unfused", f"{count:,}", reasons, "bad"))
    if layers:
        tiles.append(("Layers", f"{len(whole.layers):,}", fates, ""))
    tiles += [
        ("Nodes", f"{after:,}", f"from {before:,}", ""),
        ("Stored tensors", phrases.size(whole.bytes_after), f"from {phrases.size(whole.bytes_before)}", ""),
    ]
    if found := loss.worst(report):
        tiles.append(("Loss", loss.grade(found[2]), loss.figures(found[2]), ""))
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


def _steps(report: Report | FolderReport) -> list[str]:
    """How to run the result, and what to try next."""
    rows = [
        labelled(x.label, tag("code", x.line) if x.is_code else tag("p", x.line))
        for x in advice.ways_to_run(report)
    ]
    step = advice.next_step(report)
    rows.append(labelled("Next", tag("p", tag("b", f"{step.action}. "), *prose(step.reason))))
    return [tag("div", *rows, class_="card steps")]


def _shares(report: Report) -> list[str]:
    weights = loss.by_share(report)
    most = max((weight.loss_share or 0 for _, weight in weights), default=0) or 1
    rows = [
        (
            tag("code", name),
            str(weight.bits),
            f"{weight.loss_share:.1%}",
            tag(
                "svg",
                tag("rect", width=f"{(weight.loss_share or 0) / most:.1%}", height="100%"),
                class_="bar",
            ),
        )
        for name, weight in weights
    ]
    hint = tag("p", *prose("The worst come first, under names that --keep-float takes."), class_="muted")
    return [hint, *plain_table(("Weight", "Bits", "Share", ""), rows)] if rows else []


def _matrices(report: Report) -> list[str]:
    rows = []
    for group in grouping.by_shape(report.matrices):
        name, count, tensor, size, readers = phrases.matrix_cells(group)
        why = tag("p", *prose(group[0].reason), class_="muted") if group[0].reason else ""
        rows.append((tag("div", tag("code", name), why), count, tag("code", tensor), size, readers))
    total = "In all", f"{len(report.matrices):,}", "", phrases.size(sum(x.bytes for x in report.matrices)), ""
    return plain_table(("Matrix", "Count", "Type", "Size", "Read by"), rows, total)


def _remarks(report: Report | FolderReport, whole: Report) -> str:
    facts = [
        ("Widths", loss.rounding(whole)),
        ("Loss", "; ".join(loss.sentences(report))),
        *phrases.origins(whole),
    ]
    warnings = [
        f"{phrases.first_of(weights)}: {line}" for line, weights in grouping.by_warning(whole.weights)
    ]
    warnings += [phrases.note_of(report, *x) for x in grouping.by_note(report) if isinstance(x[0], Caution)]
    # Where a folder has several models, each has an overview with its own notes.
    models = report.models if isinstance(report, FolderReport) and len(report.models) == 1 else ()
    notes = [*report.notes, *(note for model in models for note in model.notes)]
    facts += [("Note", note) for note in notes if not isinstance(note, Caution)]
    rows = [labelled("Fast", tag("code", " ".join(whole.fast)))] if whole.fast else []
    rows += [labelled(label, tag("p", *prose(line))) for label, line in facts if line]
    return tag(
        "div",
        *(tag("p", tag("b", "Warning: "), *prose(line), class_="warning") for line in warnings),
        tag("div", *rows, class_="card facts") if rows else "",
        class_="remarks",
    )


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
    if count := sum(map(len, rows[_MOST_LAYERS:])):
        listed.append(tag("li", f"of other shapes ({count:,})"))
    parts.append(labelled("Weights", tag("ul", *listed, class_="layers")))
    return tag("article", *parts, class_=f"card kind {first.status}", id=key)


def _layers(report: Report) -> list[str]:
    tallies = dotted("p", phrases.layer_tallies(report))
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
    same = sum(
        count for op, count in report.operators_after.items() if report.operators_before.get(op) == count
    )
    others = tag("li", tag("span", "all others"), tag("span", f"{same:,} \N{RIGHTWARDS ARROW} {same:,}"))
    return [tag("ul", *changes, others if same else "", class_="card operators")] if changes else []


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
