"""The layers of a report: how they are grouped and worded, and how the terminal shows them."""

from collections import Counter
from collections.abc import Iterable, Iterator

from rich.console import RenderableType

from fuser.registry import KINDS
from fuser.report import phrases, terminal
from fuser.report.grouping import Layers, by_outcome, common_pattern
from fuser.report.terminal import field
from fuser.results.report import LayerReport, Report, Status

_NOUNS = {kind.name: kind.noun for kind in KINDS}
_FATES: dict[Status, str] = {
    "fused": "fused",
    "rewritten": "converted for this target",
    "kept": "kept, as the target has nothing faster",
    "left": "left unfused",
}
_HEADINGS = {"fused": "Fused {}", "rewritten": "Converted {}", "kept": "Kept {}", "left": "Left {} unfused"}


def tallies(report: Report) -> list[tuple[str, str]]:
    """For each kind that the model has, such as `attention` and `28 fused, 2 left unfused`."""
    counts = Counter((layer.kind, layer.status) for layer in report.layers)
    found = []
    for kind in _NOUNS:
        listed = [
            f"{counts[kind, status]:,} {fate}" for status, fate in _FATES.items() if counts[kind, status]
        ]
        if listed:
            found.append((kind, ", ".join(listed)))
    return found


def groups(layers: Iterable[LayerReport]) -> list[Layers]:
    return by_outcome(layers, list(_NOUNS))


def counted(group: Layers) -> str:
    return phrases.counted(len(group), _NOUNS[group[0].kind])


def names(group: Layers) -> str:
    return common_pattern([layer.node for layer in group])


def outcome(group: Layers) -> str:
    """Such as `14 nodes -> MultiHeadAttention`. Empty where nothing changed."""
    first = group[0]
    if first.status not in ("fused", "rewritten"):
        return ""
    return f"{phrases.counted(first.nodes_before, 'node')} -> {first.operator or 'fewer standard operators'}"


def tally_fields(report: Report) -> Iterator[RenderableType]:
    return (field(kind, tally) for kind, tally in tallies(report))


def fields(layers: Iterable[LayerReport]) -> Iterator[RenderableType]:
    for group in groups(layers):
        first = group[0]
        facts = [first.reason.code if first.reason else "", first.description, phrases.proof(first)]
        title = _HEADINGS[first.status].format(counted(group))
        yield from terminal.heading(title, facts, is_left=first.status == "left")
        yield field("nodes" if len(group) > 1 else "node", names(group))
        yield field("becomes", outcome(group))
        yield from terminal.refusal(first.reason, len(group))
