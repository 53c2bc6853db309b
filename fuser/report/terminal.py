"""The pieces of which all that is printed is made. All text from the model goes through `text`."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

from fuser.report.phrases import listed, printable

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


def fields(label: str, lines: Iterable[str]) -> list[LabelledLine]:
    """Several lines under one label."""
    return [field("" if place else label, line) for place, line in enumerate(lines)]


def heading(title: str, facts: Iterable[str], *, is_left: bool = False) -> Iterator[Text]:
    """After an empty line. Empty facts are dropped."""
    known = listed(*facts)
    yield Text()
    yield Text.assemble(text(title, "bold yellow" if is_left else "bold"), text(known and f": {known}"))


def table(names: str, *figures: str) -> Table:
    """A column of names, which may fold, and columns of figures, which may not."""
    columns = [Column(title, justify="right", no_wrap=True) for title in figures]
    return Table(Column(text(names), overflow="fold"), *columns, box=None, pad_edge=False, header_style="dim")
