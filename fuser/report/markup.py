"""HTML elements in which every string is escaped, unless it is already `Html`."""

import re
from collections.abc import Iterable, Sequence
from html import escape

from fuser.report.phrases import printable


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
