"""The layers of a report: how they are grouped and worded, and how the terminal shows them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import get_args

from rich.console import RenderableType
from rich.text import Text

from fuser.report import phrases
from fuser.report.grouping import common_pattern, masked_message
from fuser.report.terminal import field, text
from fuser.results.report import Kind, LayerReport, Report, Status

Group = tuple[LayerReport, ...]
_NOUNS = {"attention": "attention", "rotary": "rotary embedding", "norm": "norm", "activation": "activation"}
_ORDER: tuple[Status, ...] = ("left", "fused", "rewritten", "kept")
_FATES = {
    "fused": "fused",
    "rewritten": "converted for this target",
    "kept": "kept, as the target has nothing faster",
    "left": "left unfused",
}
_HEADINGS = {"fused": "Fused {}", "rewritten": "Converted {}", "kept": "Kept {}", "left": "Left {} unfused"}


def tallies(report: Report) -> list[tuple[str, str]]:
    """For each kind that the model has, such as `attention` and `28 fused, 2 left unfused`."""
    found = []
    for kind in get_args(Kind):
        counts = Counter(layer.status for layer in report.layers if layer.kind == kind)
        if counts:
            listed = (
                f"{counts[status]:,} {_FATES[status]}"
                for status in (*_ORDER[1:], _ORDER[0])
                if counts[status]
            )
            found.append((kind, ", ".join(listed)))
    return found


def groups(layers: Iterable[LayerReport]) -> list[Group]:
    """Layers that are alike and fared alike. Those that were left come first."""
    found: dict[object, list[LayerReport]] = {}
    for layer in layers:
        cause = layer.reason and (layer.reason.code, masked_message(layer.reason.message))
        found.setdefault((layer.kind, layer.status, layer.description, layer.operator, cause), []).append(
            layer
        )
    ranked = sorted(
        found.values(), key=lambda group: (_ORDER.index(group[0].status), get_args(Kind).index(group[0].kind))
    )
    return list(map(tuple, ranked))


def counted(group: Group) -> str:
    return phrases.counted(len(group), _NOUNS[group[0].kind])


def names(group: Group) -> str:
    return common_pattern([layer.node for layer in group])


def outcome(group: Group) -> str:
    """Such as `14 nodes -> MultiHeadAttention`. Empty where nothing changed."""
    first = group[0]
    if first.status not in ("fused", "rewritten"):
        return ""
    return f"{phrases.counted(first.nodes_before, 'node')} -> {first.operator or 'fewer standard operators'}"


def tally_fields(report: Report) -> Iterator[RenderableType]:
    return (field(kind, tally) for kind, tally in tallies(report))


def group_fields(group: Group) -> Iterator[RenderableType]:
    first, reason = group[0], group[0].reason
    heading = _HEADINGS[first.status].format(counted(group))
    facts = ", ".join(filter(None, [reason.code if reason else "", first.description, phrases.proof(first)]))
    yield Text()
    yield Text.assemble(
        text(heading, "bold yellow" if first.status == "left" else "bold"), text(facts and f": {facts}")
    )
    yield field("nodes" if len(group) > 1 else "node", names(group))
    yield field("becomes", outcome(group))
    if reason is not None:
        yield field("why", reason.message)
        yield field("first at" if len(group) > 1 else "at", reason.node)
        yield field("advice", reason.advice)
