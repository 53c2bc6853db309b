"""What `onnx-fuser fuse` prints: the totals, what was left, how to load the result and to speed it up."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from fuser.report import folders, layer_groups, phrases, terminal
from fuser.report.grouping import by_reason, common_name
from fuser.report.terminal import LabelledLine, Verbatim, field, text
from fuser.results.report import FolderReport, Report


def render_summary(report: Report | FolderReport) -> RenderableType:
    outcome = text(f"Wrote {report.output}" if report.output else "No model was written.")
    return Group(
        *terminal.each_model(report, _model), Text(), outcome, *_loading(report), *terminal.faster(report)
    )


class PrintableReport(Report):
    """What the API returns: it prints as the summary. The data itself knows nothing of how it is shown."""

    def __str__(self) -> str:
        return terminal.as_text(render_summary(self))


class PrintableFolderReport(FolderReport):
    def __str__(self) -> str:
        return terminal.as_text(render_summary(self))


def _model(report: Report) -> Iterator[RenderableType]:
    yield terminal.title(report)
    yield terminal.target(report)
    yield field("weights", phrases.proofs(report))
    yield from terminal.origins(report)
    moves = Counter(move for weight in report.weights for move in weight.moves)
    for place, (move, count) in enumerate(moves.most_common()):
        yield field("" if place else "changes", f"{move} ({phrases.counted(count, 'weight')})")
    yield from layer_groups.tally_fields(report)
    yield from terminal.sizes(report)
    yield field("float", phrases.largest_float(report))
    before, after = sum(report.operators_before.values()), sum(report.operators_after.values())
    yield field("nodes", f"{before:,} -> {after:,}")
    if changes := phrases.operator_changes(report):
        yield LabelledLine("operators", _aligned(changes))
    for weights in by_reason(report.weights):
        reason = weights[0].reason
        title = f"Left {phrases.counted(len(weights), 'weight')} unfused: {reason and reason.code}"
        yield from terminal.heading(title, (), is_left=True)
        yield field("weights" if len(weights) > 1 else "weight", common_name(weights))
        yield from terminal.refusal(reason, len(weights))
    yield from layer_groups.fields(layer for layer in report.layers if layer.status == "left")
    yield from terminal.remarks(report)


def _loading(report: Report | FolderReport) -> Iterator[RenderableType]:
    lines = phrases.loading(report) if isinstance(report, Report) else folders.loading(report)
    if lines and report.output:
        yield Text()
        yield text(phrases.NEEDS_LIBRARY, "bold")
        yield from (
            Verbatim(label, line) if is_code else field(label, line) for label, line, is_code in lines
        )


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
