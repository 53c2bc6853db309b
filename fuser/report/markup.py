"""HTML elements in which every string is escaped, unless it is already `Html`."""

from html import escape

from fuser.report.plain import printable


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
