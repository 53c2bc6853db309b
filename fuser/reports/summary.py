"""What `onnx-fuser fuse` prints: the totals before and after, and what was left."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from fuser.reports import layers, phrases, terminal
from fuser.reports.grouping import by_reason, common_name
from fuser.reports.terminal import Field, field, text
from fuser.results.folder import FolderReport
from fuser.results.report import Report


def render_summary(report: Report | FolderReport) -> RenderableType:
    outcome = f"Wrote {report.output}" if report.output else "No model was written."
    return Group(*terminal.each_model(report, _model), Text(), text(outcome))


def _model(report: Report) -> list[RenderableType]:
    return [*_totals(report), *_refusals(report), *terminal.remarks(report)]


def _totals(report: Report) -> Iterator[RenderableType]:
    yield terminal.title(report)
    yield terminal.target(report)
    if proofs := phrases.proofs(report):
        yield field("proof", proofs)
    moves = Counter(move for weight in report.weights for move in weight.moves)
    if moves:
        yield field("fitted", "; ".join(f"{move} ({count:,})" for move, count in moves.most_common()))
    yield from layers.tally_fields(report)
    yield field("size", f"{phrases.size(report.bytes_before)} -> {phrases.size(report.bytes_after)}")
    before, after = sum(report.operators_before.values()), sum(report.operators_after.values())
    yield field("nodes", f"{before:,} -> {after:,}")
    if changes := phrases.operator_changes(report):
        yield Field("operators", _aligned(changes))


def _aligned(changes: list[tuple[str, int, int]]) -> list[Text]:
    """Cells of one width, which fall into as many columns as the terminal has room for."""
    rows = [(text(op), f"{before:,}", f"{after:,}") for op, before, after in changes]
    name_width, before_width, after_width = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        Text.assemble(
            op, f"{before:>{name_width - len(op) + before_width + 1}} -> {after:<{after_width + 2}}"
        )
        for op, before, after in rows
    ]


def _refusals(report: Report) -> Iterator[RenderableType]:
    for weights in by_reason(report.weights):
        reason = weights[0].reason
        assert reason is not None
        yield Text()
        yield text(f"Left {phrases.counted(len(weights), 'weight')}: {reason.code}", "bold yellow")
        yield field("weights" if len(weights) > 1 else "weight", common_name(weights))
        yield from terminal.refusal(weights)
    for group in layers.groups(layer for layer in report.layers if layer.status == "left"):
        yield from layers.group_fields(group)
