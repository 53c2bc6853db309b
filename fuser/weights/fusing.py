"""The pass itself: it decides for every weight, and then writes them all."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from fuser.contracts.outcomes import FloatWeight, PassResult, WeightOutcome
from fuser.contracts.passes import Pass
from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, remove_dead
from fuser.registry import dag_of, infer_shapes, read_all
from fuser.report.phrases import counted
from fuser.results.report import WeightReport
from fuser.targets import Profile
from fuser.weights.deciding import Decider
from fuser.weights.gains import without_losses
from fuser.weights.planning import Decision, Verdict
from fuser.weights.reporting import node_step, weight_reports
from fuser.weights.writing import Rewriter
from matchers.graph.dag import Dag
from matchers.graph.ops import CASTS, CONTROL_FLOW, MEASURES, REARRANGES, SLICES
from matchers.graph.refusals import Refusal
from matchers.graph.scopes import all_nodes
from matchers.weights.sites import WeightSites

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
            notes=[*_spared_notes(verdicts), *_bfloat16_notes(dag, job.profile)],
            weights=outcomes,
            versions=[version for x in plans if (version := x.backend.profile.version_needed(x.form))],
            quantized=[decision.reference for decision in decisions if decision.reference],
            floats=[each for each in verdicts if isinstance(each, FloatWeight)],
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


def _spared_notes(verdicts: Sequence[Verdict]) -> list[str]:
    """Each reason is without the names and sizes of one matrix, so that many share a note."""
    overridable = "a caller may override an initializer that is a graph input; pass --freeze-initializers"
    reasons = Counter(
        overridable if each.code == "overridable" else each.message.partition(": its kernel")[0]
        for each in verdicts
        if isinstance(each, Refusal)
    )
    return [f"--quantize left {counted(n, 'weight')} float: {why}" for why, n in sorted(reasons.items())]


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
        f"the model still computes in bfloat16 ({', '.join(operators)}), and onnxruntime on a CPU has almost "
        "no kernels for that type, so the output may not load; export the model in float16 or float32"
    ]
