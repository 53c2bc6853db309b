"""Nobody asks for a folded weight to be recovered, so it must make the model neither slower nor larger."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from functools import cache, partial

import onnx_ir as ir

from fuser.passes.findings import Findings, Folded
from fuser.report.phrases import counted
from fuser.weights.costs import beats_float
from fuser.weights.decision import Context, Decision
from fuser.weights.fitting.packing import Packing
from matchers.graph.constants import stored_tensor


def without_losses(decisions: Sequence[Decision], context: Context, findings: Findings) -> list[Decision]:
    """All but the recoveries that do not pay. Those matrices stay float, and `findings` says why."""
    if context.floats.quantize:
        return list(decisions)  # They would become low-bit in any case, and recovery loses nothing.
    recovered = [each for each in decisions if each.origin.from_float]
    lookups = {each for each in recovered if _packing(each).form.op == "gather"}
    slower = {each for each in recovered if each not in lookups and not _is_faster(each, context)}
    larger = set(_larger([each for each in recovered if each not in slower], context))
    # Looking up a row takes a little longer in low bits, which only a faster product makes up for.
    if not any(_is_faster(each, context) for each in decisions if each not in larger):
        slower |= lookups
        larger -= lookups
    for each in recovered:
        if each in slower or each in larger:
            tensor, packing = _matrix(each), _packing(each)
            findings.quantizable.append((tensor, 8 if each in lookups else 4))
            if each in slower:
                findings.folded.append(Folded(tensor, packing.form, each.origin.bits or 8, _padding(packing)))
    if larger:
        findings.notes.append(
            f"{counted(len(larger), 'float weight')} with low-bit values stayed float, as the file would "
            "grow: other nodes still need the floats, or the blocks would be mostly padding"
        )
    return [each for each in decisions if each not in slower and each not in larger]


def _packing(decision: Decision) -> Packing:
    assert decision.plan is not None and isinstance(decision.plan.weight, Packing)
    return decision.plan.weight


def _padding(packing: Packing) -> float:
    return len(packing.columns) / packing.k


def _matrix(decision: Decision) -> ir.TensorProtocol:
    return max(filter(None, map(stored_tensor, decision.origin.stored)), key=lambda tensor: tensor.nbytes)


def _is_faster(decision: Decision, context: Context) -> bool:
    """Whether it is a low-bit product that beats a float one."""
    if (plan := decision.plan) is None or plan.form.op != "matmul":
        return False
    if not isinstance(packing := plan.weight, Packing):
        return beats_float(plan.profile, plan.form, plan.profile.cost(plan.form))
    # A float stack is copied for each row that picks from it, which costs more than any product.
    is_picked = any(value in context.routes for value in decision.node.inputs if value is not None)
    return (is_picked and plan.cost_before is None) or beats_float(
        plan.profile, plan.form, packing.cost, packing.node_k / packing.k
    )


def _larger(recovered: Sequence[Decision], context: Context) -> Iterator[Decision]:
    """The readers of each matrix whose codes take more bytes than leave the file with it."""
    freed = cache(partial(_freed_bytes, context, {each.node for each in recovered}))
    readers: defaultdict[int, list[Decision]] = defaultdict(list)
    for each in recovered:
        readers[id(_matrix(each))].append(each)
    for group in readers.values():
        added = {id(tensor): tensor.nbytes for each in group for tensor in _packing(each).tensors}
        if sum(added.values()) > sum(map(freed, {value for each in group for value in each.origin.stored})):
            yield from group


def _freed_bytes(context: Context, replaced: Set[ir.Node], stored: ir.Value) -> int:
    """None are, unless the tensor leads to replaced nodes alone."""
    pending, seen = [stored], set[ir.Node]()
    while pending:
        value = pending.pop()
        readers = [node for node in value.consumers() if node not in seen and node not in replaced]
        onward = [y for node in readers for y in node.outputs]
        if value.is_graph_output() or not all(_is_still_the_weight(context, y) for y in onward):
            return 0
        seen.update(readers)
        pending += onward
    return tensor.nbytes if (tensor := stored_tensor(stored)) is not None else 0


def _is_still_the_weight(context: Context, value: ir.Value) -> bool:
    node = value.producer()
    return (
        context.dag.is_stored(value)
        or value in context.routes
        or (node is not None and node.op_type == "Expand")
    )
