"""The pieces that the summary and the explanation share. All text from the model goes through `text`."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

from fuser.report import folders, phrases
from fuser.report.grouping import by_warning
from fuser.report.phrases import printable
from fuser.results.report import FolderReport, Reason, Report

_LABEL_WIDTH = 11
_PRINTED_WIDTH = 100


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def as_text(content: RenderableType) -> str:
    """For `print`, which knows no terminal."""
    file = io.StringIO()
    console = Console(
        file=file, width=_PRINTED_WIDTH, color_system=None, force_jupyter=False, highlight=False
    )
    console.print(content, crop=False)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


@dataclass(frozen=True)
class LabelledLine:
    """A label, and beside it items that wrap under one another. Lines break between items if they can."""

    label: str
    items: Iterable[Text]
    style: str = "dim"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        margin = Text(f"  {self.label}".ljust(_LABEL_WIDTH + 2), self.style)
        width = max(options.max_width - len(margin), 8)
        lines: list[Text] = []
        for item in self.items:
            if lines and lines[-1].cell_len + 1 + item.cell_len <= width:
                lines[-1] = Text.assemble(lines[-1], " ", item)
            else:
                lines.extend(item.wrap(console, width, overflow="fold"))
        for line in lines:
            line.rstrip()
            yield Text.assemble(margin, line)
            margin = Text(" " * len(margin))


@dataclass(frozen=True)
class Verbatim:
    """A field to be copied. It is never broken, so the terminal wraps it if it must."""

    label: str
    content: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Segment(f"  {self.label}".ljust(_LABEL_WIDTH + 2), console.get_style("dim"))
        yield Segment(f"{printable(self.content)}\n")


def field(label: str, content: str, style: str = "dim") -> LabelledLine:
    """A field with no content takes no line."""
    return LabelledLine(label, [text(content)] if content else [], style)


def heading(title: str, facts: Iterable[str], *, is_left: bool = False) -> Iterator[Text]:
    """After an empty line. Empty facts are dropped."""
    listed = ", ".join(filter(None, facts))
    yield Text()
    yield Text.assemble(text(title, "bold yellow" if is_left else "bold"), text(listed and f": {listed}"))


def table(names: str, *figures: str) -> Table:
    """A column of names, which may fold, and columns of figures, which may not."""
    columns = [Column(title, justify="right", no_wrap=True) for title in figures]
    return Table(Column(text(names), overflow="fold"), *columns, box=None, pad_edge=False, header_style="dim")


def each_model(
    report: Report | FolderReport, render: Callable[[Report], Iterable[RenderableType]]
) -> Iterator[RenderableType]:
    """One model, or a folder's models under their names and then the totals of several."""
    if isinstance(report, Report):
        yield from render(report)
        return
    for model in report.models:
        yield text(folders.name_in(report, model), "bold underline")
        yield from render(model)
        yield Text()
    if len(report.models) != 1:
        whole = folders.total(report)
        yield text(f"In all, {phrases.counted(len(report.models), 'model')}", "bold underline")
        yield title(whole)
        yield from sizes(whole)
    yield field("copied", phrases.some(report.copied))
    yield from (field("left out", line) for line in folders.left_out(report))
    yield from (field("note", note, "cyan") for note in report.notes)


def title(report: Report) -> Text:
    return text(phrases.headline(report), "bold yellow" if report.count("left") else "bold green")


def target(report: Report) -> LabelledLine:
    parts = [report.target, phrases.accuracies(report)]
    needs = f"; needs {report.runtime_version} or later" if report.runtime_version else ""
    return field("target", ", ".join(filter(None, parts)) + needs)


def origins(report: Report) -> Iterator[LabelledLine]:
    for label, sentence in phrases.origins(report):
        yield field(label, sentence, "bold yellow" if label == "quantized" else "dim")


def sizes(report: Report) -> Iterator[LabelledLine]:
    yield field("size", f"{phrases.size(report.bytes_before)} -> {phrases.size(report.bytes_after)}")
    for place, (*_, words) in enumerate(phrases.shares(report)):
        yield field("" if place else "of which", words)


def faster(report: Report | FolderReport) -> Iterator[RenderableType]:
    for model in [report] if isinstance(report, Report) else report.models:
        if model.suggestions:
            name = f"{folders.name_in(report, model)}: " if isinstance(report, FolderReport) else ""
            yield Text()
            yield text(name + phrases.FASTER, "bold")
        for each in model.suggestions:
            yield Text.assemble("  ", text(each.options, "cyan"), text(f": for {each.workload}"))
            yield field("", each.caveat)


def refusal(reason: Reason | None, count: int) -> Iterator[LabelledLine]:
    """Why that many weights or layers that fail alike were left, in the words of the first."""
    if reason:
        yield field("why", reason.message)
        yield field("first at" if count > 1 else "at", reason.node)
        yield field("advice", reason.advice)


def remarks(report: Report) -> Iterator[RenderableType]:
    warnings = by_warning(report.weights)
    if warnings or report.notes:
        yield Text()
    for warning, weights in warnings:
        yield field("warning", f"{phrases.first_of(weights)}: {warning}", "bold yellow")
    for note in report.notes:
        yield field("note", note, "cyan")
