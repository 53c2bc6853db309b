"""The pass itself: it decides for every weight, and then writes them all."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import cache, partial

import onnx_ir as ir

from fuser.contracts.outcomes import FloatWeight, PassResult, Spared, WeightOutcome
from fuser.contracts.passes import Pass
from fuser.contracts.weights import Packing
from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, remove_dead
from fuser.registry import dag_of, infer_shapes, read_all
from fuser.report.phrases import counted
from fuser.results.report import Caution, WeightReport
from fuser.targets import Profile
from fuser.weights.deciding import Decider
from fuser.weights.planning import Decision
from fuser.weights.reporting import node_step, weight_reports
from fuser.weights.writing import Rewriter
from matchers.graph.constants import stored_tensor
from matchers.graph.dag import Dag
from matchers.graph.ops import CASTS, CONTROL_FLOW, MEASURES, REARRANGES, SLICES, op_of
from matchers.graph.scopes import all_nodes
from matchers.weights.matrix_kinds import MatrixKind
from matchers.weights.sites import WeightSites
from matchers.weights.widths import whole_bits

# onnxruntime runs these on any type, since they compute nothing in it.
_ANY_TYPE = REARRANGES | CASTS | MEASURES | SLICES | CONTROL_FLOW | {"Concat", "Gather", "Constant"}


class FuseWeights(Pass):
    def run(self, model: ir.Model) -> PassResult:
        job, quantization = self.job, self.earlier.quantization
        sites = quantization.sites if quantization else WeightSites(dag_of(model))
        dag = sites.dag
        verdicts = Decider(job, sites, quantization).decide_all(read_all(model, dag.types, job.path))
        decisions = [each for each in verdicts if isinstance(each, Decision)]
        decisions.sort(key=lambda decision: dag.position(decision.node))
        # Under --quantize they would become low-bit in any case, and recovery loses nothing.
        decisions, losses = (decisions, PassResult()) if quantization else without_losses(decisions, sites)
        # Writing renames what it replaces, so the reports are made first.
        reports, rewriter = weight_reports(decisions, job), Rewriter(Editor(model), dag)
        outcomes = [_write(*each, dag, rewriter) for each in zip(decisions, reports, strict=True)]
        remove_dead(rewriter.replaced)
        trimmed = [_trim_inputs(decision.node) for decision in decisions if decision.existing]
        if rewriter.replaced and not any(node.domain == DOMAIN for node in all_nodes(model)):
            model.opset_imports.pop(DOMAIN, None)
        plans = [decision.plan for decision in decisions if decision.plan]
        result = PassResult(
            changed=bool(rewriter.replaced) or any(trimmed),
            notes=_bfloat16_notes(dag, job.profile),
            weights=outcomes,
            versions=[version for x in plans if (version := x.backend.profile.version_needed(x.form))],
            quantized=[decision.reference for decision in decisions if decision.reference],
            floats=[each for each in verdicts if isinstance(each, FloatWeight)],
            spared=[each for each in verdicts if isinstance(each, Spared)],
        )
        return losses.then(result)


def _write(decision: Decision, report: WeightReport, dag: Dag, rewriter: Rewriter) -> WeightOutcome:
    if (plan := decision.plan) is None:
        return WeightOutcome(report, [decision.node], None, decision.stored)
    nodes = rewriter.apply(decision.node, plan) if decision.writes else [decision.node]
    gives = node_step(nodes[-1], dag, plan.epilogue.output) if decision.writes else None
    return WeightOutcome(report, nodes, gives, form=plan.form, cost=plan.cost, cost_before=plan.cost_before)


def _trim_inputs(node: ir.Node) -> bool:
    """MIGraphX and DirectML count empty inputs at the end, and then lose the zero points."""
    count = max((place for place, value in enumerate(node.inputs, 1) if value is not None), default=0)
    if node.graph is None or count == len(node.inputs):
        return False
    node.resize_inputs(count)
    return True


def _bfloat16_notes(before: Dag, profile: Profile) -> list[str]:
    """A fused weight is computed in float32 between two Casts, but the nodes around it stay as they are."""
    model, bfloat16 = before.model, ir.DataType.BFLOAT16
    if profile.runtime != "onnxruntime" or "bfloat16" in profile.matmul.dtypes:
        return []
    if all(dtype != bfloat16 for dtype, _ in before.types.values()):
        return []
    values = {value for value, (dtype, _) in infer_shapes(model).types.items() if dtype == bfloat16}
    nodes = [node for node in all_nodes(model) if not values.isdisjoint((*node.inputs, *node.outputs))]
    if not (operators := sorted({node.op_type for node in nodes} - _ANY_TYPE)):
        return []
    return [
        Caution(
            f"the model still computes in bfloat16 ({', '.join(operators)}), and onnxruntime on a CPU has "
            "almost no kernels for that type, so the output may not load; export the model in float16 or "
            "float32"
        )
    ]


def without_losses(decisions: Sequence[Decision], sites: WeightSites) -> tuple[list[Decision], PassResult]:
    """All but the recoveries that do not pay, and what the report is to say of those.

    Nobody asks for a folded weight to be recovered, so it must make the model neither slower nor larger.
    """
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
        form = replace(packing.form, bits=whole_bits(each.found.bits or 8))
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
