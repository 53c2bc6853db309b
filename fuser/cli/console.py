"""Where the command writes: results to standard output, errors and progress to standard error."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from fuser.report.phrases import printable
from fuser.report.terminal import text


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would exit with 1.
        raise BrokenPipeError


def show(renderable: RenderableType) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may be in a script that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    # A line of code is left whole, to be copied.
    _Console(markup=False, highlight=False, emoji=False).print(renderable, crop=False)


def show_rows(rows: Iterable[Sequence[str]], headings: Sequence[str] = ()) -> None:
    table = Table(box=None, show_header=bool(headings), pad_edge=False)
    for heading in headings or ("", ""):
        table.add_column(heading, overflow="fold")
    for label, *cells in rows:
        table.add_row(text(label, "bold"), *map(text, cells))
    show(table)


def emit(content: str) -> None:
    """Write text that a program will read: never wrapped or styled, and UTF-8 whatever the code page."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.stdout.write(content)


def complain(message: str) -> None:
    print(f"onnx-fuser: {printable(message)}", file=sys.stderr)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Give a `progress` callback that draws a bar, or None where standard error is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
