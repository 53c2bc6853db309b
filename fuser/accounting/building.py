"""The report of one model: its totals before the first pass, and all the rest after the last."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version

import onnx_ir as ir

from fuser.accounting.ledger import ledger, matrices, storage
from fuser.accounting.suggestions import Advisor
from fuser.contracts.outcomes import LayerOutcome, PassResult, Spared, WeightOutcome
from fuser.contracts.passes import Job
from fuser.errors import flag
from fuser.formats import DOMAIN, SHARED_CACHE
from fuser.kernels import library
from fuser.operators.checks import type_name
from fuser.operators.operator import CompositeOperator, WeightOperator
from fuser.registry import dag_of, infer_shapes, operator_of, release_needed
from fuser.report.phrases import counted
from fuser.report.summary import PrintableReport
from fuser.results.report import Caution, LayerReport, Report, Step, WeightReport
from fuser.storage.tensors import stored_bytes
from fuser.targets.versions import newest, version_key
from fuser.weights.reporting import integer_reports
from matchers.graph.constants import stored_tensor
from matchers.graph.dag import Dag
from matchers.graph.ops import name_of
from matchers.graph.scopes import all_graphs, all_nodes

_FAST = "target", "quantize", "accuracy", "shared_cache", "cache_type", "last_logits", "skip_padding"


def first_report(model: ir.Model, job: Job) -> Report:
    """Of a run that has changed nothing yet."""
    operators, size = _operators(model), stored_bytes(model)
    source = None if job.path is None else str(job.path)
    return PrintableReport(source, None, job.profile.name, job.accuracy, (), operators, operators, size, size)


def last_report(first: Report, model: ir.Model, job: Job, done: PassResult) -> Report:
    runtime, dag = job.profile.runtime, dag_of(model)
    needed = newest([*done.versions, *map(release_needed, all_nodes(model))])
    found, written = integer_reports(dag, on_x86=job.backend.weights.is_timed), set(done.replaced_by.values())
    # The weights of a QMoE that took over an expert block have their entries already.
    integers = {node: reports for node, reports in found.items() if node not in written}
    entries = ledger(model, infer_shapes(model).types, done, integers)
    advisor, weights = Advisor(dag, job, done, entries), _weights(dag, done, integers)
    spared = {id(tensor): each.reason for each in done.spared for tensor in each.tensors}
    reasons = {entry.name: spared.get(id(entry.tensor)) for entry in entries}
    others = tuple(replace(each, reason=reasons[each.name]) for each in matrices(entries, integers))
    stored = storage(entries)
    all_float = not weights and any(each.is_float for each in others)
    notes = [
        *fast_note(job.left_out),
        *done.notes,
        *_spared_notes(job, done.spared),
        *map(Caution, advisor.slower_note()),
        *_too_old(runtime, needed),
    ]
    notes += [*advisor.folded_note(), *advisor.float_note(stored, all_float=all_float)]
    return replace(
        first,
        weights=weights,
        layers=tuple(_layer(node, outcome, done) for node, outcome in done.layers.items()),
        quantize=job.quantize,
        fast=_flags(job),
        operators_after=_operators(model),
        bytes_after=stored_bytes(model),
        runtime_version=needed and f"{runtime} {needed}",
        notes=tuple(notes),
        storage=stored,
        matrices=others,
        suggestions=advisor.suggestions(),
        library=_library(model),
        skipped=tuple(sorted(job.skip)),
        shared_cache=SHARED_CACHE in model.metadata_props,
    )


def _flags(job: Job) -> tuple[str, ...]:
    """Those that `--fast` stood for, as they are typed."""
    chosen = job.implied | job.needed
    values = {name: job.profile.name if name == "target" else getattr(job, name) for name in chosen}
    names = (name for name in _FAST if values.get(name))
    return tuple(flag(name) if values[name] is True else f"{flag(name)} {values[name]}" for name in names)


def fast_note(left_out: Mapping[str, str]) -> list[str]:
    """One line for all that `--fast` left out, if there is any."""
    names = (name for name in _FAST if name in left_out)
    parts = [f"{flag(name)}{' fuser' * (name == 'target')} ({left_out[name]})" for name in names]
    return [f"--fast leaves out {', '.join(parts)}"] if parts else []


def _spared_notes(job: Job, spared: Sequence[Spared]) -> Iterator[str]:
    option, reasons = "--quantize" if job.quantize else "--bits", Counter(each.reason for each in spared)
    for why, count in sorted(reasons.items()):
        yield f"{option} left {counted(count, 'weight')} float: {why}"
    for pattern in (x for x in job.kept.idle if not any(repr(x) in why for why in reasons)):
        yield f"--keep-float {pattern!r} matches no float matrix, nor a node that reads one"


def _library(model: ir.Model) -> str | None:
    if not any(node.domain == DOMAIN for graph in all_graphs(model, functions=True) for node in graph):
        return None
    return library.FILE_NAME if library.missing() else library.path()


def _weights(
    dag: Dag, done: PassResult, integers: Mapping[ir.Node, Sequence[WeightReport]]
) -> tuple[WeightReport, ...]:
    """In running order. A chain that an integer kernel takes in whole is not one that was left."""
    placed, place = [], -1
    for outcome in done.weights:
        node, _ = done.follow(outcome.nodes[-1])
        place = dag.position(node) if node in dag.graph else place
        if node not in integers:
            placed.append((place, _weight(outcome, done)))
    placed += [(dag.position(node), report) for node, reports in integers.items() for report in reports]
    return tuple(report for _, report in sorted(placed, key=lambda each: each[0]))


def _operators(model: ir.Model) -> dict[str, int]:
    return dict(sorted(Counter(node.op_type for node in all_nodes(model)).items()))


def _too_old(runtime: str, needed: str | None) -> list[str]:
    with suppress(PackageNotFoundError, ValueError):
        installed = version(runtime)
        if needed and version_key(installed)[:2] < version_key(needed):
            return [
                Caution(
                    f"{runtime} {installed} is installed, and may refuse or miscompute this model: "
                    f"run it on {needed} or later"
                )
            ]
    return []


def _weight(outcome: WeightOutcome, done: PassResult) -> WeightReport:
    """With the tensor and the nodes that stand in the chain's place now."""
    report, followed = outcome.report, [done.follow(node) for node in outcome.nodes]
    moves = [move for _, made in followed for move in made]
    if outcome.gives is None and not moves:
        return report
    nodes = list(dict.fromkeys(node for node, _ in followed if node.graph is not None))
    stored = [
        (x, tensor)
        for node in nodes
        if isinstance(operator_of(node), WeightOperator | CompositeOperator)
        for x in node.inputs
        if x and (tensor := stored_tensor(x))
    ]
    steps = [
        Step("Initializer", name_of(x), type_name(t.dtype), tuple(t.shape.numpy())) for x, t in stored[:1]
    ]
    steps += [Step(node.op_type, name_of(node), None, None) for node in nodes]
    if nodes:
        gives = outcome.gives or report.chain[-1]
        steps[-1] = replace(steps[-1], dtype=gives.dtype, shape=gives.shape)
    status = "rewritten" if report.status == "kept" else report.status
    return replace(report, status=status, moves=(*report.moves, *moves), result=tuple(steps))


def _layer(node: ir.Node, outcome: LayerOutcome, done: PassResult) -> LayerReport:
    report, (successor, _) = outcome.report, done.follow(node)
    if outcome.was is None and report.status != "fused":
        return report
    operator = None if successor.graph is None else successor.op_type
    changed = outcome.was is not None and (
        operator != outcome.was or (successor is not node and node not in done.separated_from)
    )
    reason = report.reason if operator else None  # Its node may have turned out to be unread.
    return replace(report, status="rewritten" if changed else report.status, operator=operator, reason=reason)
