"""The pass itself: it decides for every weight, and then writes them all."""

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.formats.tiled import has_integer_modes
from fuser.graph.editing import Editor, remove_dead
from fuser.passes.base import Pass
from fuser.passes.findings import Kernel, WeightOutcome
from fuser.registry import infer_shapes, read_all
from fuser.results.report import Step
from fuser.weights.candidate import node_keys
from fuser.weights.decision import Context, Decision
from fuser.weights.fitting.packing import Packing
from fuser.weights.floats.gains import without_losses
from fuser.weights.floats.policy import FloatPolicy
from fuser.weights.jobs import decide_all
from fuser.weights.loadable import bfloat16_notes
from fuser.weights.reporting import weight_reports
from fuser.weights.steps import node_step
from fuser.weights.writing.rewriter import Rewriter
from matchers.graph.dag import Dag
from matchers.graph.scopes import all_nodes


class FuseWeights(Pass):
    name = "weights"

    def run(self, model: ir.Model) -> bool:
        job, findings, types = self.job, self.job.findings, infer_shapes(model).types
        floats = FloatPolicy("recover" not in job.skip, job.quantize, node_keys(model) if job.check else {})
        context = Context(Dag(model, types), job.profile, job.accuracy, job.spool, floats)
        decisions = decide_all(context, read_all(model, types, job.path), job.progress)
        decisions = without_losses(decisions, context, findings)
        # Writing renames what it replaces, so the reports are made first.
        reports, rewriter = weight_reports(decisions, context), Rewriter(Editor(model), context)
        for decision, report in zip(decisions, reports, strict=True):
            nodes, gives = _write(decision, context.dag, rewriter)
            left = () if decision.plan else decision.origin.stored
            findings.weights.append(WeightOutcome(report, nodes, gives, _kernel(decision), left))
        findings.stand_ins += filter(None, (decision.origin.stand_in for decision in decisions))
        findings.notes += floats.notes()
        findings.quantizable += floats.untouched
        plans = [decision.plan for decision in decisions if decision.plan]
        findings.versions += filter(None, (plan.profile.version_needed(plan.form) for plan in plans))
        remove_dead(rewriter.replaced)
        trimmed = [_trim_inputs(decision.node) for decision in decisions if decision.origin.existing]
        findings.notes += bfloat16_notes(model, types, job.profile)
        if rewriter.replaced and not any(node.domain == DOMAIN for node in all_nodes(model)):
            model.opset_imports.pop(DOMAIN, None)
        return bool(rewriter.replaced) or any(trimmed)


def _kernel(decision: Decision) -> Kernel | None:
    if (plan := decision.plan) is None:
        return None
    packing, existing = plan.weight if isinstance(plan.weight, Packing) else None, decision.origin.existing
    cost, held = packing.cost if packing else plan.profile.cost(plan.form), packing or existing
    only_exact = held is not None and held.codebook is not None and not has_integer_modes(held.codebook)
    return Kernel(plan.form, decision.origin.bits or plan.form.bits, cost, plan.cost_before, only_exact)


def _trim_inputs(node: ir.Node) -> bool:
    """MIGraphX and DirectML count empty inputs at the end, and then lose the zero points."""
    count = max((place for place, value in enumerate(node.inputs, 1) if value is not None), default=0)
    if node.graph is None or count == len(node.inputs):
        return False
    node.resize_inputs(count)
    return True


def _write(decision: Decision, dag: Dag, rewriter: Rewriter) -> tuple[list[ir.Node], Step | None]:
    """The nodes that now do the work, and what they give if they are new."""
    if decision.plan is None or not decision.writes:
        return [decision.node], None
    nodes = rewriter.apply(decision.node, decision.plan)
    return nodes, node_step(nodes[-1], dag, decision.plan.epilogue.output)
