"""Tables that can be pasted into the docs."""

from collections.abc import Iterable, Sequence


def print_row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print_row(row)
    print(flush=True)
