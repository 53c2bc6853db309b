"""What `fuse` prints: what changed, the size, the loss, how to run the result, and the next step.

It fits a screen. Each part has a rank, and the parts are taken in that order while there is room.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from types import MappingProxyType

from rich.console import Group, RenderableType
from rich.text import Text

from fuser.report import advice, grouping, loss, phrases, terminal
from fuser.report.phrases import counted
from fuser.report.terminal import Verbatim, field, fields, listing, text
from fuser.results.report import Caution, FolderReport, Report
from fuser.results.runs import Verification

LINES, COLUMNS = 29, 80
_MOST_MODELS = 6
_MOST_REASONS = 3
_MOST_NOTES = 2
_NOTABLE = 0.05
"""Of a model's bytes."""

Checks = Mapping[str, Verification]
"""What `--check` found, by the names of the models."""


class _Rank(IntEnum):
    ALWAYS = 0
    RESULT = 1
    RUNNING = 2
    REASONS = 3
    DETAIL = 4


@dataclass(frozen=True, eq=False)
class _Part:
    rank: _Rank
    lines: Sequence[RenderableType]
    counts_as: str = ""
    """The noun under which it is counted if it is left out."""


def render_summary(
    report: Report | FolderReport,
    checks: Checks = MappingProxyType({}),
    *,
    failed: bool = False,
    is_alone: bool = True,
) -> RenderableType:
    """A run that `failed` has written nothing, and its next step is to read why.

    Where it `is_alone`, and not under the explanation, a line points to that.
    """
    whole = grouping.total(report)
    parts = [*_result(report, whole), *_checked(checks), *_models(report), *_files(report)]
    parts += [*_left(whole), *_remarks(report)]
    ending = [*_running(report), *(() if failed else _next(report))]
    shown = _fitting([*parts, *ending], LINES - 1)
    others = Counter(part.counts_as for part in parts if part.counts_as and part not in shown)
    rest = " and ".join(counted(count, f"more {noun}") for noun, count in sorted(others.items()))
    more = [field("details", f"--verbose has the rest{rest and ', with '}{rest}")] * is_alone
    above, below = (
        [line for part in group if part in shown for line in part.lines] for group in (parts, ending)
    )
    return Group(*above, *more, *below)


class PrintableReport(Report):
    """What the API returns: it prints as the summary. The data itself knows nothing of how it is shown."""

    def __str__(self) -> str:
        return terminal.as_text(render_summary(self))


class PrintableFolderReport(FolderReport):
    def __str__(self) -> str:
        return terminal.as_text(render_summary(self))


def _fitting(parts: Iterable[_Part], room: int) -> set[_Part]:
    shown = set()
    for part in sorted((each for each in parts if each.lines), key=lambda each: each.rank):
        height = terminal.height(Group(*part.lines), COLUMNS)
        if height <= room or part.rank is _Rank.ALWAYS:
            shown.add(part)
            room -= height
    return shown


def _result(report: Report | FolderReport, whole: Report) -> Iterator[_Part]:
    count = len(grouping.models(report))
    yield _Part(_Rank.ALWAYS, [terminal.title(whole, f"{counted(count, 'model')}: " * (count != 1))])
    yield _Part(_Rank.RESULT, [listing("--fast", " ".join(whole.fast))])
    yield _Part(_Rank.RESULT, [listing("target", phrases.target(whole))])
    if len(loss.quantized(whole)) < len(whole.weights):
        yield _Part(_Rank.REASONS, [field("weights", phrases.proofs(whole))])
    yield _Part(_Rank.RESULT, [listing("layers", phrases.layers_changed(whole))])
    yield _Part(_Rank.RESULT, [listing("widths", loss.widths(whole))])
    yield _Part(_Rank.DETAIL, [field("nodes", phrases.nodes(whole))])
    floats = whole.storage.float if whole.storage and whole.weights else 0
    still = f", of which {phrases.size(floats)} is still float" * (floats > _NOTABLE * whole.bytes_after)
    yield _Part(_Rank.ALWAYS, [field("size", phrases.sizes(whole) + still)])
    for place, line in enumerate(fields("loss", loss.sentences(report))):
        yield _Part(_Rank.RESULT if place else _Rank.ALWAYS, [line])


def _checked(checks: Checks) -> Iterator[_Part]:
    """The verdict of the worst check."""
    if not checks:
        return
    worst = min(checks.values(), key=lambda each: (each.passed, each.inconclusive))
    if worst.passed:
        found = worst.summary if len(checks) == 1 else f"the outputs match in all {len(checks):,} comparisons"
        yield _Part(_Rank.ALWAYS, [field("check", f"passed: {found}", "green")])
        return
    verdict = "inconclusive, so try the result on real inputs" if worst.inconclusive else "failed"
    yield _Part(_Rank.ALWAYS, [field("check", verdict, "bold yellow" if worst.inconclusive else "bold red")])
    yield _Part(_Rank.RESULT, [field("", worst.summary)])


def _models(report: Report | FolderReport) -> Iterator[_Part]:
    if isinstance(report, FolderReport) and 1 < len(report.models) <= _MOST_MODELS:
        names = [phrases.name_in(report, model) for model in report.models]
        width = max(map(len, names))
        rows = (f"{name:{width}}  {phrases.sizes(x)}" for name, x in zip(names, report.models, strict=True))
        yield _Part(_Rank.DETAIL, fields("models", rows))


def _files(report: Report | FolderReport) -> Iterator[_Part]:
    if isinstance(report, FolderReport) and report.left_out:
        line = f"{counted(len(report.left_out), 'path')} of the input, which the result does not need"
        yield _Part(_Rank.DETAIL, [field("left out", line)])


def _left(whole: Report) -> Iterator[_Part]:
    """The commonest reasons, those of weights first."""
    groups = [(counted(len(each), "weight"), each[0].reason) for each in grouping.by_reason(whole.weights)]
    layers = phrases.layer_groups(layer for layer in whole.layers if layer.status == "left")
    groups += [(count, each[0].reason) for count, each in sorted(layers, key=lambda each: -len(each[1]))]
    for place, (count, reason) in enumerate(groups):
        if reason is not None:
            why = field("left", f"{count} ({reason.code}): {reason.message}", "bold yellow")
            lines = [why, field("", reason.advice)] * (place < _MOST_REASONS)
            yield _Part(_Rank.REASONS if place else _Rank.RUNNING, lines, "reason")


def _remarks(report: Report | FolderReport) -> Iterator[_Part]:
    """Every warning, and of the notes those that say what became of an option."""
    for warning, weights in grouping.by_warning(grouping.total(report).weights):
        line = f"{counted(len(weights), 'weight')}: {warning}"
        yield _Part(_Rank.ALWAYS, [field("warning", line, "bold yellow")])
    notes = [
        (note, phrases.note_of(report, note, models), models) for note, models in grouping.by_note(report)
    ]
    others, count = 0, len(grouping.models(report))
    for note, line, models in sorted(notes, key=lambda each: not isinstance(each[0], Caution)):
        lines = [field("note", line, "cyan")]
        if isinstance(note, Caution):
            yield _Part(_Rank.ALWAYS, [field("warning", line, "bold yellow")])
        elif note.startswith("--fast"):
            # It is no news that an option suits only some of a folder's models.
            yield _Part(_Rank.RUNNING, lines * (models[0] is None or len(models) >= count), "note")
        else:
            others += note.startswith("--")
            yield _Part(_Rank.DETAIL, lines * (note.startswith("--") and others <= _MOST_NOTES), "note")


def _running(report: Report | FolderReport) -> Iterator[_Part]:
    wrote = text(f"Wrote {report.output}" if report.output else "No model was written.", "bold")
    yield _Part(_Rank.ALWAYS, [Text(), wrote])
    ways = advice.ways_to_run(report)
    lines = [Verbatim(x.label, x.line) if x.is_code else field(x.label, x.line) for x in ways]
    yield _Part(_Rank.RESULT, lines[:1])
    yield _Part(_Rank.RUNNING, lines[1:])


def _next(report: Report | FolderReport) -> Iterator[_Part]:
    step = advice.next_step(report)
    yield _Part(_Rank.ALWAYS, [Text(), Text.assemble(("Next: ", "bold"), text(step.action, "bold cyan"))])
    yield _Part(_Rank.RESULT, [field("why", step.reason)])
