"""What `onnx-fuser explain` prints: each kind of chain once, and under it the layers that have it."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from fuser.reports import phrases, terminal
from fuser.reports.data import Report, Step
from fuser.reports.grouping import Weights, abridged, by_chain, by_layer, fault_index
from fuser.reports.terminal import Field, field, text

_MOST_STEPS = 9
_MOST_ROWS = 12
_HEADINGS = {
    "left": "Left {}",
    "fused": "Fused {}",
    "rewritten": "Rewrote {}, already fused",
    "kept": "Kept {}, already fused",
}


def render_explanation(report: Report) -> RenderableType:
    kinds = [part for weights in by_chain(report.weights) for part in _kind(weights)]
    return Group(terminal.title(report), terminal.target(report), *kinds, *terminal.remarks(report))


def _kind(weights: Weights) -> Iterator[RenderableType]:
    first = weights[0]
    heading = _HEADINGS[first.status].format(phrases.counted(len(weights), "weight"))
    facts = filter(None, [first.reason and first.reason.code, phrases.encoding(first), first.proof])
    yield Text()
    yield Text.assemble(
        text(heading, "bold yellow" if first.reason else "bold"), text(f": {', '.join(facts)}".rstrip(": "))
    )
    yield Field("chain", _chain(first.chain, fault_index(first)))
    if first.result:
        yield Field("becomes", _chain(first.result, None))
    if first.moves:
        yield field("fitted", "; ".join(first.moves))
    if first.reason:
        yield field("why", first.reason.message)
        yield field("first at" if len(weights) > 1 else "at", first.reason.node)
        if first.reason.advice:
            yield field("advice", first.reason.advice)
    yield Padding(_layers(weights), (0, 0, 0, 2), expand=False)


def _chain(steps: Sequence[Step], fault: int | None) -> list[Text]:
    """A step shows its type and its shape only where they change."""
    items: list[Text] = []
    previous: Step | None = None
    for entry in abridged(steps, fault, _MOST_STEPS):
        arrow = Text("-> " if items else "", "dim")
        if isinstance(entry, int):
            items.append(Text.assemble(arrow, (f"({entry:,} more)", "dim")))
            previous = None
            continue
        step, at_fault = entry
        dtype = "" if previous and previous.dtype == step.dtype else (step.dtype or "").lower()
        shape = "" if previous and previous.shape == step.shape else phrases.dimensions(step)
        if at_fault:
            op = text(f">>{step.op}<<", "bold red")
        else:
            op = text("" if step.op == "Initializer" and dtype + shape else step.op)
        items.append(Text.assemble(arrow, Text(" ").join(filter(None, [op, text(dtype + shape, "cyan")]))))
        previous = step
    return items


def _layers(weights: Weights) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("weight", overflow="fold")
    for heading in ("count", "K x N", "block", "size"):
        table.add_column(heading, justify="right", no_wrap=True)
    rows = by_layer(weights, _MOST_ROWS)
    for layers in rows[:_MOST_ROWS]:
        first = layers.weights[0]
        size = phrases.size(sum(weight.bytes_before for weight in layers.weights))
        if first.result:
            size += f" -> {phrases.size(sum(weight.bytes_after for weight in layers.weights))}"
        cells = layers.name, f"{len(layers.weights):,}", phrases.matrix(first), str(first.block_size or "?")
        table.add_row(*map(text, cells), size)
    if rest := rows[_MOST_ROWS:]:
        count = sum(len(layers.weights) for layers in rest)
        table.add_row(text("other shapes (see --json)", "dim"), f"{count:,}")
    return table
