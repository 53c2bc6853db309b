"""The pieces of which all that is printed is made. All text from the model goes through `text`."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

from fuser.report.phrases import headline, listed, printable
from fuser.results.report import Report

_LABEL_WIDTH = 10
_PRINTED_WIDTH = 100


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def as_text(content: RenderableType, width: int = _PRINTED_WIDTH) -> str:
    """For `print`, which knows no terminal."""
    file = io.StringIO()
    console = Console(
        file=file, width=width, color_system=None, force_jupyter=False, legacy_windows=False, highlight=False
    )
    console.print(content, crop=False)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def height(content: RenderableType, width: int) -> int:
    """The rows that it takes in a terminal, which wraps the lines that are left whole."""
    printed = as_text(content, width)
    return sum(-(-cell_len(line) // width) or 1 for line in printed.split("\n")) if printed else 0


@dataclass(frozen=True)
class LabelledLine:
    """A label, and beside it items that wrap under one another. Lines break between items if they can."""

    label: str
    items: Iterable[Text]
    style: str = "dim"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        margin = Text(f"  {self.label} ".ljust(_LABEL_WIDTH + 2), self.style)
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
        yield Segment(f"  {self.label} ".ljust(_LABEL_WIDTH + 2), console.get_style("dim"))
        yield Segment(f"{printable(self.content)}\n")


def field(label: str, content: str, style: str = "dim") -> LabelledLine:
    """A field with no content takes no line."""
    return LabelledLine(label, [text(content)] if content else [], style)


def listing(label: str, content: str) -> LabelledLine:
    """A field that breaks only between the items of a list, or before an option."""
    return LabelledLine(label, [text(item) for item in re.split(r"(?<=[,;]) | (?=--)", content) if item])


def fields(label: str, lines: Iterable[str]) -> list[LabelledLine]:
    """Several lines under one label."""
    return [field("" if place else label, line) for place, line in enumerate(lines)]


def title(report: Report, start: str = "") -> Text:
    line = headline(report)
    line = start + line[0].lower() + line[1:] if start else line
    return text(line, "bold yellow" if report.count("left") else "bold green")


def heading(title: str, facts: Iterable[str], *, is_left: bool = False) -> Iterator[Text]:
    """After an empty line. Empty facts are dropped."""
    known = listed(*facts)
    yield Text()
    yield Text.assemble(text(title, "bold yellow" if is_left else "bold"), text(known and f": {known}"))


def table(names: str, *figures: str) -> Table:
    """A column of names, which may fold, and columns of figures, which may not."""
    columns = [Column(title, justify="right", no_wrap=True) for title in figures]
    return Table(Column(text(names), overflow="fold"), *columns, box=None, pad_edge=False, header_style="dim")
