"""Nobody asks for a folded weight to be recovered, so it must make the model neither slower nor larger."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import cache, partial

import onnx_ir as ir

from fuser.contracts.outcomes import FloatWeight, PassResult
from fuser.contracts.weights import Packing
from fuser.report.phrases import counted
from fuser.weights.planning import Decision
from matchers.graph.constants import stored_tensor
from matchers.graph.ops import op_of
from matchers.weights.matrix_kinds import MatrixKind
from matchers.weights.sites import WeightSites
from matchers.weights.widths import BITS


def without_losses(decisions: Sequence[Decision], sites: WeightSites) -> tuple[list[Decision], PassResult]:
    """All but the recoveries that do not pay, and what the report is to say of those."""
    recovered = [each for each in decisions if each.found.from_float]
    lookups = {each for each in recovered if _packing(each).form.op == "gather"}
    slower = {each for each in recovered if each not in lookups and not _is_faster(each, sites)}
    larger = set(_larger([each for each in recovered if each not in slower], sites))
    # Looking up a row takes a little longer in low bits, which only a faster product makes up for.
    if not any(_is_faster(each, sites) for each in decisions if each not in larger):
        slower |= lookups
        larger -= lookups
    lost, floats = slower | larger, []
    for each in (each for each in recovered if each in lost):
        tensor, packing = _matrix(each), _packing(each)
        kind: MatrixKind = "embedding" if each in lookups else "projection"
        form = replace(packing.form, bits=min(bits for bits in BITS if bits >= (each.found.bits or 8)))
        folded = (form, len(packing.columns) / packing.k) if each in slower else None
        floats.append(FloatWeight(tensor, kind, packing.n, packing.k, folded))
    note = (
        f"{counted(len(larger), 'float weight')} with low-bit values stayed float, as the file would "
        "grow: other nodes still need the floats, or the blocks would be mostly padding"
    )
    result = PassResult(notes=[note] if larger else [], floats=floats)
    return [each for each in decisions if each not in lost], result


def _packing(decision: Decision) -> Packing:
    assert decision.plan is not None and decision.plan.packing is not None
    return decision.plan.packing


def _matrix(decision: Decision) -> ir.TensorProtocol:
    return max(filter(None, map(stored_tensor, decision.stored)), key=lambda tensor: tensor.nbytes)


def _is_faster(decision: Decision, sites: WeightSites) -> bool:
    """Whether it is a low-bit product that beats a float one."""
    if (plan := decision.plan) is None or plan.form.op != "matmul":
        return False
    backend, packing = plan.backend.weights, plan.packing
    if packing is None:
        return backend.beats_float(plan.form, plan.cost)
    # A float stack is copied for each row that picks from it, which costs more than any product.
    is_picked = plan.cost_before is None and any(value in sites.routes for value in decision.node.inputs)
    return is_picked or backend.beats_float(plan.form, plan.cost, packing.node_k / packing.k)


def _larger(recovered: Sequence[Decision], sites: WeightSites) -> Iterator[Decision]:
    """The readers of each matrix whose codes take more bytes than leave the file with it."""
    freed = cache(partial(_freed_bytes, sites, {each.node for each in recovered}))
    readers: defaultdict[int, list[Decision]] = defaultdict(list)
    for each in recovered:
        readers[id(_matrix(each))].append(each)
    for group in readers.values():
        added = {id(tensor): tensor.nbytes for each in group for tensor in _packing(each).tensors}
        if sum(added.values()) > sum(map(freed, {value for each in group for value in each.stored})):
            yield from group


def _freed_bytes(sites: WeightSites, replaced: Set[ir.Node], stored: ir.Value) -> int:
    """None are, unless the tensor leads to replaced nodes alone."""
    pending, seen = [stored], set[ir.Node]()
    while pending:
        value = pending.pop()
        readers = [node for node in value.consumers() if node not in seen and node not in replaced]
        onward = [y for node in readers for y in node.outputs]
        others = (y for y in onward if not sites.dag.is_stored(y) and y not in sites.routes)
        if value.is_graph_output() or any(op_of(y.producer()) != "Expand" for y in others):
            return 0
        seen.update(readers)
        pending += onward
    return tensor.nbytes if (tensor := stored_tensor(stored)) is not None else 0
