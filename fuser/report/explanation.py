"""What `onnx-fuser explain` prints: each kind of chain once, and under it the layers that have it."""

from collections.abc import Iterator, Sequence
from os.path import commonprefix

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from fuser.report import layer_groups, phrases, terminal
from fuser.report.grouping import Weights, abridged, by_chain, by_name, by_shape, fault_index
from fuser.report.terminal import LabelledLine, field, text
from fuser.results.report import FolderReport, Matrix, Report, Step

_MOST_STEPS = 9
_MOST_ROWS = 12
_HEADINGS = {
    "left": "Left {} unfused",
    "fused": "Fused {}",
    "recovered": "Recovered {} from floats",
    "quantized": "Quantized {}",
    "rewritten": "Repacked {} for this target",
    "kept": "Kept {}, needing no change",
    "integer": "Kept {}, on an integer kernel already",
}


def render_explanation(report: Report | FolderReport) -> RenderableType:
    return Group(*terminal.each_model(report, _model), *terminal.faster(report))


def _model(report: Report) -> Iterator[RenderableType]:
    yield terminal.title(report)
    yield terminal.target(report)
    yield from terminal.origins(report)
    yield from layer_groups.tally_fields(report)
    yield from terminal.sizes(report)
    for weights in by_chain(report.weights):
        yield from _kind(weights)
    yield from _matrices("Still float", [each for each in report.matrices if not each.in_operator])
    yield from _matrices("Inside operators", [each for each in report.matrices if each.in_operator])
    yield from layer_groups.fields(report.layers)
    yield from terminal.remarks(report)


def _matrices(heading: str, matrices: Sequence[Matrix]) -> Iterator[RenderableType]:
    if not matrices:
        return
    total = phrases.size(sum(matrix.bytes for matrix in matrices))
    yield from terminal.heading(heading, [phrases.counted(len(matrices), "matrix"), total])
    table = terminal.table("matrix", "count")
    table.add_column("type", overflow="fold")
    table.add_column("size", justify="right", no_wrap=True)
    table.add_column("read by", overflow="fold")
    groups = by_shape(matrices)
    for group in groups[:_MOST_ROWS]:
        count, size = f"{len(group.members):,}", phrases.size(group.bytes)
        table.add_row(text(group.name), count, text(group.tensor), size, text(group.readers))
    if rest := groups[_MOST_ROWS:]:
        count, size = f"{sum(len(each.members) for each in rest):,}", phrases.size(sum(x.bytes for x in rest))
        table.add_row(text("other shapes (see --json)", "dim"), count, "", size)
    yield Padding(table, (0, 0, 0, 2), expand=False)


def _kind(weights: Weights) -> Iterator[RenderableType]:
    first = weights[0]
    heading = _HEADINGS[phrases.outcome(first)].format(phrases.counted(len(weights), "weight"))
    yield from terminal.heading(heading, phrases.facts(weights), is_left=first.reason is not None)
    yield LabelledLine("chain", _chain(first.chain, fault_index(first)))
    if first.result:
        yield LabelledLine("becomes", _chain(first.result, None))
        before, after = sum(w.bytes_before for w in weights), sum(w.bytes_after for w in weights)
        yield field("size", f"{phrases.size(before)} -> {phrases.size(after)}")
    if any(weight.shared for weight in weights):
        yield field(
            "shared", "other nodes read the same tensor, which is stored once; its size is split among them"
        )
    if first.moves:
        yield field("changes", "; ".join(first.moves))
    yield from terminal.refusal(first.reason, len(weights))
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
            op = text(f"{step.op} (at fault)", "bold red")
        else:
            op = text("" if step.op == "Initializer" and dtype + shape else step.op)
        items.append(Text.assemble(arrow, Text(" ").join(filter(None, [op, text(dtype + shape, "cyan")]))))
        previous = step
    return items


def _layers(weights: Weights) -> Table:
    # The heading gives a block size that all share, which leaves more room for names.
    mixed = len({weight.block_size for weight in weights}) > 1
    rows = by_name(weights, _MOST_ROWS)
    ending = _shared_ending([row.name for row in rows])
    names = f"weight (+ {ending})" if ending else "weight"
    table = terminal.table(names, "count", "in x out", "size", *(["block"] if mixed else []))
    for row in rows[:_MOST_ROWS]:
        first = row.weights[0]
        size = phrases.size(sum(weight.bytes_before for weight in row.weights))
        block = [str(first.block_size or "?")] if mixed else []
        name = text(row.name.removesuffix(ending))
        table.add_row(name, f"{len(row.weights):,}", phrases.matrix(first), size, *block)
    if rest := rows[_MOST_ROWS:]:
        count = sum(len(row.weights) for row in rest)
        table.add_row(text("other shapes (see --json)", "dim"), f"{count:,}")
    return table


def _shared_ending(names: Sequence[str]) -> str:
    """A long ending that an exporter gave every name, such as `.parametrizations.weight.original0`."""
    if len(set(names)) < 2:
        return ""
    shared = commonprefix([name.split(".")[:0:-1] for name in names])  # noqa: RUF071
    ending = "".join(f".{part}" for part in reversed(shared))
    return ending if len(ending) > len(".weight_quantized") else ""
