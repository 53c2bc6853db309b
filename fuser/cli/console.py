"""Where the command writes: results to standard output, errors and progress to standard error."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from rich.console import Console, Group, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from fuser.report.phrases import printable
from fuser.report.terminal import text

_SECONDS_BETWEEN_LINES = 60


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would exit with 1.
        raise BrokenPipeError


def show(*renderables: RenderableType) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may be in a script that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    # A line of code is left whole, to be copied.
    _Console(markup=False, highlight=False, emoji=False).print(Group(*renderables), crop=False)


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
def progress_bar(label: str, *, waits: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Give a `progress` callback. It draws a bar on a terminal, and elsewhere writes a line a minute.

    A bar that `waits` for the first call leaves the terminal to the bars of a download until then.
    """
    console = Console(stderr=True)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield _progress_lines(label)
        return
    columns = TextColumn(label), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=None)

    def update(done: int, total: int) -> None:
        bar.start()
        bar.update(task, completed=_percent(done, total), total=100)

    try:
        if not waits:
            bar.start()
        yield update
    finally:
        bar.stop()


def _progress_lines(label: str) -> Callable[[int, int], None]:
    start = last = monotonic()

    def write(done: int, total: int) -> None:
        nonlocal last
        if (now := monotonic()) - last >= _SECONDS_BETWEEN_LINES:
            last = now
            complain(f"{label.lower()}: {_percent(done, total)}% after {timedelta(seconds=int(now - start))}")

    return write


def _percent(done: int, total: int) -> int:
    """Never 100, at which the bar would stop its clock, since checking and writing come after the steps."""
    return min(100 * done // max(total, 1), 99)
