"""What `explain` and `--verbose` print: each kind of chain once, and under it the weights that have it."""

from collections.abc import Iterable, Iterator, Sequence
from os.path import commonprefix

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from fuser.report import grouping, loss, phrases, terminal
from fuser.report.grouping import Weights, common_name
from fuser.report.terminal import LabelledLine, field, fields, text
from fuser.results.report import Caution, FolderReport, LayerReport, Matrix, Reason, Report, Step

_MOST_STEPS = 9
_MOST_ROWS = 12
_MOST_COPIES = 8
_HEADINGS = {
    "left": "Left {} unfused",
    "fused": "Fused {}",
    "recovered": "Recovered {} from floats",
    "quantized": "Quantized {}",
    "rewritten": "Repacked {} for this target",
    "kept": "Kept {}, needing no change",
    "integer": "Kept {}, on an integer kernel already",
}
_LAYER_HEADINGS = _HEADINGS | {"rewritten": "Converted {}", "kept": "Kept {}"}


def render_explanation(report: Report | FolderReport) -> RenderableType:
    return Group(*(_explained(report) if isinstance(report, Report) else _folder(report)), *_faster(report))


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


def _explained(report: Report) -> Iterator[RenderableType]:
    yield from _totals(report)
    for weights in grouping.by_chain(report.weights):
        yield from _kind(weights)
    yield from _matrices("Still float", [each for each in report.matrices if not each.in_operator])
    yield from _matrices("Inside operators", [each for each in report.matrices if each.in_operator])
    yield from _layers(report.layers)
    yield from _operators(report)
    yield from _shares(report)
    yield from _remarks(report)


def _matrices(heading: str, matrices: Sequence[Matrix]) -> Iterator[RenderableType]:
    if not matrices:
        return
    total = phrases.size(sum(matrix.bytes for matrix in matrices))
    yield from terminal.heading(heading, [phrases.counted(len(matrices), "matrix"), total])
    table = terminal.table("matrix", "count")
    table.add_column("type", overflow="fold")
    table.add_column("size", justify="right", no_wrap=True)
    table.add_column("read by", overflow="fold")
    groups = grouping.by_shape(matrices)
    for group in groups[:_MOST_ROWS]:
        table.add_row(*map(text, phrases.matrix_cells(group)))
    if rest := tuple(each for group in groups[_MOST_ROWS:] for each in group):
        _, count, _, size, _ = phrases.matrix_cells(rest)
        table.add_row(text("other shapes (see --json)", "dim"), count, "", size)
    yield Padding(table, (0, 0, 0, 2), expand=False)
    yield from fields("why", (f"{common_name(x)}: {x[0].reason}" for x in groups[:_MOST_ROWS] if x[0].reason))


def _kind(weights: Weights) -> Iterator[RenderableType]:
    first = weights[0]
    heading = _HEADINGS[phrases.outcome(first)].format(phrases.counted(len(weights), "weight"))
    yield from terminal.heading(heading, phrases.facts(weights), is_left=first.reason is not None)
    yield LabelledLine("chain", _chain(first.chain, grouping.fault_index(first)))
    if first.result:
        yield LabelledLine("becomes", _chain(first.result, None))
        before, after = sum(w.bytes_before for w in weights), sum(w.bytes_after for w in weights)
        yield field("size", f"{phrases.size(before)} -> {phrases.size(after)}")
    yield field("changes", "; ".join(first.moves))
    yield from _refusal(first.reason, len(weights))
    yield Padding(_names(weights), (0, 0, 0, 2), expand=False)


def _chain(steps: Sequence[Step], fault: int | None) -> list[Text]:
    """A step shows its type and its shape only where they change."""
    items: list[Text] = []
    previous: Step | None = None
    for entry in grouping.abridged(steps, fault, _MOST_STEPS):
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


def _names(weights: Weights) -> Table:
    # The heading gives a block size that all share, which leaves more room for names.
    mixed = len({weight.block_size for weight in weights}) > 1
    rows = grouping.by_name(weights, _MOST_ROWS)
    ending = _shared_ending(list(map(common_name, rows)))
    names = f"weight (+ {ending})" if ending else "weight"
    table = terminal.table(names, "count", "in x out", "size", *(["block"] if mixed else []))
    for row in rows[:_MOST_ROWS]:
        first = row[0]
        size = phrases.size(sum(weight.bytes_before for weight in row))
        block = [str(first.block_size or "?")] if mixed else []
        name = text(common_name(row).removesuffix(ending))
        table.add_row(name, f"{len(row):,}", phrases.matrix(first), size, *block)
    if count := sum(map(len, rows[_MOST_ROWS:])):
        table.add_row(text("other shapes (see --json)", "dim"), f"{count:,}")
    return table


def _shared_ending(names: Sequence[str]) -> str:
    """A long ending that an exporter gave every name, such as `.parametrizations.weight.original0`."""
    if len(set(names)) < 2:
        return ""
    shared = commonprefix([name.split(".")[:0:-1] for name in names])  # noqa: RUF071
    ending = "".join(f".{part}" for part in reversed(shared))
    return ending if len(ending) > len(".weight_quantized") else ""


def _folder(report: FolderReport) -> Iterator[RenderableType]:
    """Its models under their names, and then the totals of several."""
    for model in report.models:
        yield text(phrases.name_in(report, model), "bold underline")
        yield from _explained(model)
        yield Text()
    if len(report.models) != 1:
        whole = grouping.total(report)
        yield text(f"In all, {phrases.counted(len(report.models), 'model')}", "bold underline")
        yield terminal.title(whole)
        yield field("widths", loss.widths(whole))
        yield from _sizes(whole)
    shown = report.copied[:_MOST_COPIES] if len(report.copied) > _MOST_COPIES + 1 else report.copied
    others = len(report.copied) - len(shown)
    yield field("copied", ", ".join(shown) + (f" and {others:,} more" if others else ""))
    yield from (field("left out", line) for line in phrases.left_out(report))
    yield from map(_note, report.notes)


def _totals(report: Report) -> Iterator[RenderableType]:
    yield terminal.title(report)
    yield terminal.listing("--fast", " ".join(report.fast))
    yield field("target", phrases.target(report))
    yield field("weights", phrases.proofs(report))
    yield from (field(label, sentence) for label, sentence in phrases.origins(report))
    yield terminal.listing("widths", loss.rounding(report))
    yield from fields("loss", loss.sentences(report))
    if report.loss and len(report.loss.distances) > 1:
        yield from fields("outputs", (f"{x.name}: {loss.figures(x)}" for x in report.loss.distances))
    yield from fields("layers", phrases.layer_tallies(report))
    yield from _sizes(report)


def _operators(report: Report) -> Iterator[RenderableType]:
    if changes := phrases.operator_changes(report):
        yield from terminal.heading("Nodes", [phrases.nodes(report)])
        yield LabelledLine("operators", _aligned(changes))


def _sizes(report: Report) -> Iterator[LabelledLine]:
    yield field("size", phrases.sizes(report))
    yield from fields("of which", (words for *_, words in phrases.shares(report)))


def _shares(report: Report) -> Iterator[RenderableType]:
    if weights := loss.by_share(report):
        yield from terminal.heading(phrases.SHARES, ["the worst first, by names that --keep-float takes"])
        table = terminal.table("weight", "in x out", "bits", "share")
        for name, weight in weights:
            table.add_row(text(name), phrases.matrix(weight), str(weight.bits), f"{weight.loss_share:.1%}")
        yield Padding(table, (0, 0, 0, 2), expand=False)


def _layers(layers: Iterable[LayerReport]) -> Iterator[RenderableType]:
    for count, group in phrases.layer_groups(layers):
        first = group[0]
        facts = [first.reason.code if first.reason else "", first.description, phrases.proof(first)]
        title = _LAYER_HEADINGS[first.status].format(count)
        yield from terminal.heading(title, facts, is_left=first.status == "left")
        yield field("nodes" if len(group) > 1 else "node", common_name(group))
        yield field("becomes", phrases.replacement(first))
        yield from _refusal(first.reason, len(group))


def _faster(report: Report | FolderReport) -> Iterator[RenderableType]:
    for model in grouping.models(report):
        if model.suggestions:
            name = f"{phrases.name_in(report, model)}: " if isinstance(report, FolderReport) else ""
            yield Text()
            yield text(name + phrases.FASTER, "bold")
        for each in model.suggestions:
            yield Text.assemble("  ", text(each.options, "cyan"), text(f": for {each.workload}"))
            yield field("", each.caveat)


def _refusal(reason: Reason | None, count: int) -> Iterator[LabelledLine]:
    """Why that many weights or layers that fail alike were left, in the words of the first."""
    if reason:
        yield field("why", reason.message)
        yield field("first at" if count > 1 else "at", reason.node)
        yield field("advice", reason.advice)


def _remarks(report: Report) -> Iterator[RenderableType]:
    warnings = grouping.by_warning(report.weights)
    if warnings or report.notes:
        yield Text()
    for warning, weights in warnings:
        yield field("warning", f"{phrases.first_of(weights)}: {warning}", "bold yellow")
    yield from map(_note, report.notes)


def _note(note: str) -> LabelledLine:
    return field("warning", note, "bold yellow") if isinstance(note, Caution) else field("note", note, "cyan")
