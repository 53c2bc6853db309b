"""The report as one HTML page that needs no other file and no network.

Every string reaches the page through `_tag`, which escapes all that is not already `_Html`.
"""

import hashlib
from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from pathlib import PurePath

from fuser.reports import phrases
from fuser.reports.data import Report, Step, WeightReport
from fuser.reports.grouping import Weights, abridged, by_chain, by_layer, by_warning, fault_index
from fuser.reports.plain import printable

_MOST_STEPS = 36
_MOST_LAYERS = 12
_COLUMNS = (
    "Weight",
    "Status",
    "Read by",
    "K",
    "N",
    "Bits",
    "Block",
    "Zero point",
    "Before",
    "After",
    "Outcome",
)
_NUMERIC = ("K", "N", "Bits", "Block", "Before", "After")


class _Html(str):
    """Markup, as opposed to text."""


def _tag(name: str, /, *children: str, **attributes: object) -> _Html:
    """An element. In an attribute's name, `_` is `-`, and a last `_` is dropped."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(printable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    inner = "".join(child if isinstance(child, _Html) else escape(printable(child)) for child in children)
    return _Html(f"<{name}{spelled}>" if name in ("meta", "input") else f"<{name}{spelled}>{inner}</{name}>")


def report_html(report: Report) -> str:
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    # The browser is told to run these two texts and to load nothing, whatever a name holds.
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    name = PurePath(report.source).name if report.source else "Model in memory"
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", http_equiv="Content-Security-Policy", content=policy),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", f"{name} - onnx-fuser"),
        _tag("style", _Html(style)),
    )
    kinds = list(enumerate(by_chain(report.weights)))
    main = _tag(
        "main",
        _header(report, name),
        _totals(report),
        _remarks(report),
        _section("left", "Left as they were", [_kind(*kind) for kind in kinds if kind[1][0].reason]),
        _section("fused", "Fused", [_kind(*kind) for kind in kinds if not kind[1][0].reason]),
        _section("operators", "Operators", _operators(report)),
        _section("weights", "All weights", _weights(report, kinds)),
    )
    body = _tag("body", main, _tag("script", _Html(script)))
    return f"<!doctype html>\n{_tag('html', head, body, lang='en')}\n"


def _digest(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _section(key: str, heading: str, parts: Sequence[str]) -> str:
    return _tag("section", _tag("h2", heading), *parts, id=key) if parts else ""


def _header(report: Report, name: str) -> str:
    facts = [
        f"Target {report.target}",
        phrases.accuracies(report),
        report.runtime_version and f"needs {report.runtime_version} or later",
        report.output and f"written to {report.output}",
    ]
    return _tag(
        "header",
        _tag("p", "onnx-fuser report", class_="eyebrow"),
        _tag("h1", name),
        _tag("p", phrases.headline(report), class_="headline"),
        _tag("p", " \N{MIDDLE DOT} ".join(filter(None, facts)), class_="muted"),
    )


def _totals(report: Report) -> str:
    left = report.count("left")
    before, after = sum(report.operators_before.values()), sum(report.operators_after.values())
    reasons = ", ".join(dict.fromkeys(weight.reason.code for weight in report.weights if weight.reason))
    tiles = [
        ("In fused form", f"{len(report.weights) - left:,}", phrases.proofs(report), "good"),
        ("Left", f"{left:,}", reasons, "bad" if left else ""),
        ("Nodes", f"{after:,}", f"from {before:,}", ""),
        ("Stored tensors", phrases.size(report.bytes_after), f"from {phrases.size(report.bytes_before)}", ""),
    ]
    return _tag(
        "div",
        *(
            _tag("div", _tag("span", label), _tag("b", value), _tag("small", detail), class_=f"card {tone}")
            for label, value, detail, tone in tiles
        ),
        id="totals",
    )


def _remarks(report: Report) -> str:
    warnings = (
        _tag("p", _tag("b", f"Warning on {phrases.first_of(weights)}: "), text, class_="warning")
        for text, weights in by_warning(report.weights)
    )
    return _tag("div", *warnings, *(_tag("p", note, class_="note") for note in report.notes), id="remarks")


def _badge(weight: WeightReport) -> str:
    return _tag("span", weight.status, class_=f"badge {weight.status}")


def _kind(index: int, weights: Weights) -> str:
    first = weights[0]
    facts = [
        first.reason.code if first.reason else None,
        phrases.encoding(weights),
        first.proof,
        *first.moves,
    ]
    detail = _tag("span", " \N{MIDDLE DOT} ".join(filter(None, facts)), class_="muted")
    parts: list[str] = [_tag("h3", _badge(first), phrases.counted(len(weights), "weight"), detail)]
    if first.reason:
        parts += [
            _tag("p", first.reason.message, class_="why"),
            _tag("p", _tag("b", "At fault: "), _tag("code", first.reason.node)),
            _tag("p", _tag("b", "What to do: "), first.reason.advice) if first.reason.advice else "",
        ]
    parts.append(_chain("Before" if first.result else "Chain", first.chain, fault_index(first)))
    if first.result:
        parts.append(_chain("After", first.result, None))
    rows = by_layer(weights, _MOST_LAYERS)
    layers = [
        _tag("li", _tag("code", row.name), f" {phrases.matrix(row.weights[0])} ({len(row.weights):,})")
        for row in rows[:_MOST_LAYERS]
    ]
    if len(rows) > _MOST_LAYERS:
        layers.append(_tag("li", f"and {phrases.counted(len(rows) - _MOST_LAYERS, 'other shape')}"))
    parts.append(_labelled("Layers", _tag("ul", *layers, class_="layers")))
    return _tag("article", *parts, class_=f"card kind {first.status}", id=f"kind-{index}")


def _labelled(label: str, content: str) -> str:
    return _tag("div", _tag("span", label, class_="eyebrow"), content, class_="labelled")


def _chain(label: str, steps: Sequence[Step], fault: int | None) -> str:
    boxes = []
    for entry in abridged(steps, fault, _MOST_STEPS):
        if isinstance(entry, int):
            boxes.append(_tag("div", _tag("b", f"{entry:,} more"), _tag("code", "..."), class_="step gap"))
            continue
        step, at_fault = entry
        fused = any(op in step.op for op in ("MatMulNBits", "GatherBlockQuantized", "TiledGather"))
        role = "fault" if at_fault else "stored" if step.op in phrases.STORED else "packed" if fused else ""
        caption = _tag("b", step.op, _tag("i", "at fault") if at_fault else "")
        tensor = _tag("code", phrases.tensor_type(step) or "?")
        boxes.append(_tag("div", caption, tensor, class_=f"step {role}", title=step.name))
    return _labelled(label, _tag("ol", *(_tag("li", box) for box in boxes), class_="chain"))


def _operators(report: Report) -> list[str]:
    changes = [
        _tag(
            "li",
            _tag("span", op),
            _tag("span", f"{before:,} \N{RIGHTWARDS ARROW} ", _tag("b", f"{after:,}")),
            class_="more" if after > before else "fewer",
        )
        for op, before, after in phrases.operator_changes(report)
    ]
    return [_tag("ul", *changes, class_="card operators")] if changes else []


def _weights(report: Report, kinds: Iterable[tuple[int, Weights]]) -> list[str]:
    if not report.weights:
        return []
    kind_of = {id(weight): index for index, weights in kinds for weight in weights}
    ordered = sorted(report.weights, key=lambda weight: weight.status != "left")
    statuses = dict.fromkeys(weight.status for weight in ordered)
    controls = _tag(
        "div",
        _tag("input", type="search", id="filter", placeholder="Filter weights", aria_label="Filter weights"),
        _tag(
            "select",
            _tag("option", "Any status", value=""),
            *(_tag("option", status) for status in statuses),
            id="status",
            aria_label="Status",
        ),
        _tag("output", phrases.counted(len(ordered), "weight"), id="shown", class_="muted"),
        class_="controls",
    )
    headings = (
        _tag("th", _tag("button", column), scope="col", class_="number" if column in _NUMERIC else None)
        for column in _COLUMNS
    )
    rows = (_row(weight, kind_of[id(weight)]) for weight in ordered)
    table = _tag("table", _tag("thead", _tag("tr", *headings)), _tag("tbody", *rows))
    return [controls, _tag("div", table, class_="card scroll")]


def _row(weight: WeightReport, kind: int) -> str:
    def number(value: int | None, shown: str = "") -> str:
        return _tag("td", shown or ("" if value is None else str(value)), class_="number", data_value=value)

    outcome = weight.reason.code if weight.reason else weight.proof or "unchanged"
    return _tag(
        "tr",
        _tag("td", _tag("code", weight.name)),
        _tag("td", _badge(weight)),
        _tag("td", weight.consumer, title=weight.node),
        *map(number, (weight.k, weight.n, weight.bits, weight.block_size)),
        _tag("td", weight.zero_point or ""),
        *(number(count, phrases.size(count)) for count in (weight.bytes_before, weight.bytes_after)),
        _tag("td", _tag("a", outcome, href=f"#kind-{kind}", title=weight.reason and weight.reason.message)),
        data_status=weight.status,
    )
