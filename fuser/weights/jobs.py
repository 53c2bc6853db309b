"""Decides for every weight of a model, on several threads."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor, as_completed

import onnx_ir as ir

from fuser.cores import usable_cores
from fuser.progress import Progress
from fuser.registry import Packed
from fuser.weights.chains import ChainSource, left_unread
from fuser.weights.decision import Context, Decision
from fuser.weights.existing import NodeSource
from fuser.weights.fitting.fitter import Fitter
from fuser.weights.floats.source import FloatSource
from fuser.weights.lookups import RowsSource
from fuser.weights.planning import Planner
from matchers.graph.constants import origin, stored_tensor
from matchers.graph.dag import CODE_TYPES, Dag
from matchers.weights.consumers.gather import dequantized_rows
from matchers.weights.consumers.use import Site
from matchers.weights.matrix_kinds import MatrixKinds
from matchers.weights.screening import far_down_a_chain
from matchers.weights.sites import find_sites

Task = Site | Sequence[Packed]

# Each thread holds one weight's codes, and numpy leaves the interpreter lock too seldom to feed more.
MOST_THREADS = 4

# Below this many stored bytes a weight is all interpreter time, which threads only fight over.
_THREADED_BYTES = 1 << 16


def decide_all(
    context: Context, existing: Sequence[Sequence[Packed]], progress: Progress | None
) -> list[Decision]:
    """In running order. The readers of one stored tensor are one job, so that they can share its packing."""
    dag = context.dag
    jobs: defaultdict[ir.Value, list[Task]] = defaultdict(list)
    for weights in existing:
        jobs[origin(weights[0].b)].append(weights)
    sites = find_sites(dag, context.routes)
    roles = MatrixKinds(dag, sites)
    if not (context.floats.recover or context.floats.quantize):
        sites = [site for site in sites if not site.is_float]
    largest_leaves = _largest_leaves(dag, [site.weight for site in sites])
    leaves = [largest_leaves.get(site.weight.producer(), site.weight) for site in sites]
    # Exporters store a tied head as a transposed copy of the embedding. In one job they can share again.
    tables = {
        _size(x): x for site, x in zip(sites, leaves, strict=True) if site.is_float and _is_lookup(site)
    }
    by_node: defaultdict[ir.Node, list[Decision]] = defaultdict(list)
    too_far = far_down_a_chain(dag, [site for site in sites if not site.is_float])
    for site, leaf in zip(sites, leaves, strict=True):
        if site in too_far:
            by_node[site.node].append(left_unread(dag, site, leaf))
            continue
        may_be_tied = site.is_float and (_is_lookup(site) or roles.is_last(site))
        jobs[tables.get(_size(leaf), leaf) if may_be_tied else leaf].append(site)

    largest = max(map(_size, jobs), default=0)
    with ThreadPoolExecutor(min(usable_cores(), MOST_THREADS) if largest >= _THREADED_BYTES else 1) as pool:
        # The largest first: the output head would otherwise run alone at the end.
        futures = [
            pool.submit(_run, context, roles, jobs[key]) for key in sorted(jobs, key=_size, reverse=True)
        ]
        try:
            for done, future in enumerate(as_completed(futures), 1):
                future.result()
                if progress is not None:
                    progress(done, len(futures))
        finally:
            pool.shutdown(cancel_futures=True)
    for decision in (decision for future in futures for decision in future.result()):
        by_node[decision.node].append(decision)
    return [decision for node in dag.ordered(by_node) for decision in by_node[node]]


def _largest_leaves(dag: Dag, values: Sequence[ir.Value]) -> dict[ir.Node | None, ir.Value]:
    """For each node behind the values, the largest tensor in its cone. Of equal ones, the first read."""
    best: dict[ir.Node | None, tuple[tuple[int, ...], ir.Value]] = {}
    for position, node in enumerate(dag.cone(*values)):
        found = [
            best.get(value.producer()) or ((_size(value), -position, -index), value)
            for index, value in enumerate(dag.operands(node))
        ]
        if found:
            best[node] = max(found, key=lambda ranked: ranked[0])
    return {node: value for node, (_, value) in best.items()}


def _size(value: ir.Value) -> int:
    tensor = stored_tensor(value)
    return 0 if tensor is None or tensor.dtype.is_string() else tensor.nbytes


def _is_lookup(task: Task) -> bool:
    return task.node.op_type == "Gather" if isinstance(task, Site) else task[0].form.op == "gather"


def _run(context: Context, roles: MatrixKinds, tasks: Sequence[Task]) -> list[Decision]:
    """Whether one reader's choice stores the weight twice shows only once all have chosen."""
    decisions, repeated = _attempt(context, roles, tasks, set(), force=False)
    written = [decision.plan for decision in decisions if decision.plan and decision.plan.proof]
    scaled = bool(repeated) and any(plan.epilogue.scale is not None for plan in written)
    # If one output or node leaves the stored tensor, all must, or it would stay too.
    split = bool(written) and any(decision.keeps for decision in decisions)
    return _attempt(context, roles, tasks, repeated, force=split)[0] if scaled or split else decisions


def _attempt(
    context: Context, roles: MatrixKinds, tasks: Sequence[Task], unscaled: Set[bytes], *, force: bool
) -> tuple[list[Decision], Set[bytes]]:
    tied = any(map(_is_lookup, tasks))
    fitter = Fitter(context.profile, context.spool, shared=len(tasks) > 1, tied=tied, unscaled=unscaled)
    planner = Planner(context, fitter, force)
    # Products choose the packing, since their speed depends on it. A tied embedding follows.
    decisions = _decisions(planner, roles, sorted(tasks, key=_is_lookup))
    return [decision for decision in decisions if decision], fitter.repeated()


def _decisions(planner: Planner, roles: MatrixKinds, tasks: Sequence[Task]) -> Iterator[Decision | None]:
    context, previous = planner.context, None
    for task in tasks:
        if not isinstance(task, Site):
            yield from (planner.decide(NodeSource(context.dag, context.profile, packed)) for packed in task)
            continue
        for source in _sources(context, roles, task):
            if previous is not None:
                source.cone.continue_from(previous)
            previous = source.cone
            if (decision := planner.decide(source)) is not None:
                yield decision
                break


def _sources(context: Context, roles: MatrixKinds, site: Site) -> Iterator[ChainSource]:
    """What the site may be. The first that turns out to hold a low-bit weight counts."""
    dag, floats = context.dag, context.floats
    if (
        _is_lookup(site)
        and dag.dtype(site.weight) in CODE_TYPES
        and (rows := dequantized_rows(dag, site.node, context.routes))
    ):
        if rows.stack is not site.weight:
            return  # These are the zero points of other codes.
        yield RowsSource(dag, context.profile, rows)
    if not site.is_float:
        yield ChainSource(dag, context.profile, site)
    if site.is_consumer and dag.is_stored(site.weight) and (floats.recover or floats.quantize):
        yield FloatSource(context, roles, site)
