"""The results of `verify` and `bench`, for the terminal."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fuser.report import terminal
from fuser.report.phrases import counted, printable
from fuser.report.terminal import text
from fuser.results.runs import Bench, Comparison, Measurement, Timing, Tolerance, Verification, worst

_MOST_OUTPUTS = 8  # beyond this, outputs that differ only in a number share a row
_MOST_OPERATORS = 8


def render_verification(verification: Verification) -> RenderableType:
    parts: list[RenderableType] = [text(f"Inputs: {run}", "dim") for run in verification.runs]
    parts += [text(f"Note: {note}", "yellow") for note in verification.notes]
    for title, outputs, tolerance in (
        ("As deployed", verification.outputs, verification.tolerance),
        ("With float activations", verification.outputs_at_exact, verification.tolerance_at_exact),
    ):
        if outputs and tolerance:
            parts += ["", _heading(title, tolerance), _outputs(outputs)]
    if verification.distances:
        parts += [
            "",
            text("Distance from the original, on these inputs", "bold"),
            _distances(verification),
        ]
    if found := verification.first_divergence:
        parts += ["", text(f"{found.op_type} {found.node}: {found.value.name} {found.value.problem}")]
    verdict, style = ("Passed", "green") if verification.passed else ("Failed", "red")
    if verification.inconclusive:
        verdict, style = "Inconclusive", "yellow"
    return Group(*parts, "", Text.assemble((verdict, f"bold {style}"), ": ", printable(verification.summary)))


def _distances(verification: Verification) -> Table:
    table = terminal.table("output", "KL", "top-1", "cosine")
    for each in verification.distances[:_MOST_OUTPUTS]:
        figures = (_number(each.kl, ".2g"), _number(each.top1_agreement, ".0%"), _number(each.cosine, ".5f"))
        table.add_row(text(each.name), *figures)
    return table


def render_bench(bench: Bench) -> RenderableType:
    names = _short_names([load.model for load in bench.loads])
    loads = terminal.table("model", "load", "RSS")
    for load in bench.loads:
        loads.add_row(text(names[load.model]), _duration(load.seconds), _megabytes(load.rss_bytes))
    parts: list[RenderableType] = [loads]
    parts += [text(f"Note: {names[load.model]} {load.note}", "yellow") for load in bench.loads if load.note]
    parts += [text(f"{names[x.model]} runs {' + '.join(x.files)}") for x in bench.loads if x.files]
    shared = {each.model for run in bench.measurements for each in run.timings if each.shared_cache}
    parts += [
        text(f"{names[model]} keeps its cache in one shared buffer") for model in names if model in shared
    ]
    for measurement in bench.measurements:
        timings = tuple(replace(timing, model=names[timing.model]) for timing in measurement.timings)
        parts += ["", *_measurement(replace(measurement, timings=timings))]
    threads = f"--threads {bench.threads}" if bench.threads else "onnxruntime's default threads"
    return Group(
        *parts, "", text(f"Medians of {counted(bench.rounds, 'interleaved round')}, {threads}", "dim")
    )


class PrintableBench(Bench):
    """What the API returns: it prints as the tables of `onnx-fuser bench`."""

    def __str__(self) -> str:
        return terminal.as_text(render_bench(self))


def _short_names(paths: list[str]) -> dict[str, str]:
    """File names, where they tell the models apart."""
    names = {path: PurePath(path).name for path in paths}
    return names if len(set(names.values())) == len(names) else {path: path for path in paths}


def _heading(title: str, tolerance: Tolerance) -> Text:
    limits = f"rtol {tolerance.rtol:g}, atol {tolerance.atol:g}"
    if tolerance.spare_rows:
        limits += f", in {1 - tolerance.spare_rows:.1%} of rows"
    return Text.assemble((title, "bold"), f" ({tolerance.dtype}, {tolerance.accuracy}; {limits})")


def _outputs(outputs: Sequence[Comparison]) -> Table:
    families: dict[str, list[Comparison]] = {}
    for output in outputs:
        key = re.sub(r"\d+", "*", output.name) if len(outputs) > _MOST_OUTPUTS else output.name
        families.setdefault(key, []).append(output)
    table = terminal.table("output", "largest error", "relative", "top-1")
    table.add_column("result", overflow="fold")
    for key, family in families.items():
        row = worst(family)
        problem = row.problem if row.largest_error is None or row.passed else "too far"
        table.add_row(
            text(f"{key} (worst of {len(family)})" if len(family) > 1 else row.name),
            _number(row.largest_error, ".2e"),
            _number(row.relative_error, ".1e"),
            _number(row.top1_agreement, ".0%"),
            text(problem, "red") if problem else text("ok", "green"),
        )
    return table


def _measurement(measurement: Measurement) -> Iterator[RenderableType]:
    stepped = measurement.timings[0].tokens_per_second is not None
    title = measurement.kind.capitalize() + f" at depth {measurement.depth}" * (measurement.depth is not None)
    yield Text.assemble((title, "bold"), (f"  {printable(measurement.timings[0].inputs)}", "dim"))
    table = terminal.table("model", "median", "spread", *["tokens/s"] * stepped, "speedup", "RSS")
    for timing in measurement.timings:
        table.add_row(
            text(timing.model),
            _duration(timing.median_seconds),
            f"{timing.spread:.0%}",
            *[_number(timing.tokens_per_second, ",.1f")] * stepped,
            f"{timing.speedup:.2f}x",
            _megabytes(timing.rss_bytes),
        )
    yield table
    for timing in measurement.timings:
        if timing.inputs != measurement.timings[0].inputs:
            yield text(f"Note: {timing.model} has other inputs: {timing.inputs}", "yellow")
        if timing.operators:
            yield from ("", _operators(timing))


def _operators(timing: Timing) -> Table:
    table = terminal.table(f"operators of {timing.model}", "calls", "time", "share")
    for operator in timing.operators[:_MOST_OPERATORS]:
        table.add_row(
            text(operator.op_type), str(operator.calls), _duration(operator.seconds), f"{operator.share:.0%}"
        )
    if rest := timing.operators[_MOST_OPERATORS:]:
        calls, seconds, share = map(
            sum, zip(*((each.calls, each.seconds, each.share) for each in rest), strict=True)
        )
        table.add_row(f"{len(rest)} others", str(calls), _duration(seconds), f"{share:.0%}")
    return table


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.0f} MB"
