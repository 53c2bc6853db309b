"""The pass itself: decides for every weight, and then writes them all."""

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, remove_dead
from fuser.operators import dag_of, infer_shapes, read_all
from fuser.passes.base import Pass
from fuser.passes.findings import WeightOutcome
from fuser.passes.weights.deciding import decide_all
from fuser.passes.weights.decision import Context, Decision
from fuser.passes.weights.describe import node_step
from fuser.passes.weights.notes import speed_notes
from fuser.passes.weights.writing.rewriter import Rewriter
from matchers.graph.dag import Dag
from matchers.graph.scopes import all_nodes


class FuseWeights(Pass):
    name = "weights"

    def run(self, model: ir.Model) -> bool:
        job, findings = self.job, self.job.findings
        context = Context(dag_of(model), job.profile, job.accuracy, job.spool)
        decisions = decide_all(context, read_all(model, infer_shapes(model).types, job.path), job.progress)
        editor = Editor(model)
        rewriter = Rewriter(editor, job.profile)
        findings.weights += [_write(decision, context.dag, editor, rewriter) for decision in decisions]
        findings.versions += [decision.version for decision in decisions if decision.version]
        findings.notes += speed_notes(decisions, job.profile)
        remove_dead(rewriter.replaced)
        if rewriter.replaced and not any(node.domain == DOMAIN for node in all_nodes(model)):
            model.opset_imports.pop(DOMAIN, None)
        return bool(rewriter.replaced)


def _write(decision: Decision, dag: Dag, editor: Editor, rewriter: Rewriter) -> WeightOutcome:
    if decision.fusion is not None:
        replaced, nodes = decision.fusion.epilogue.output, rewriter.apply(decision.fusion)
    elif decision.mend is not None:
        patch, replaced = editor.at(decision.node), decision.node.outputs[0]
        rewriter.take_over(patch, replaced, decision.mend(patch))
        nodes = patch.nodes
    else:
        return WeightOutcome(decision.report, [decision.node], None)
    return WeightOutcome(decision.report, nodes, node_step(nodes[-1], dag, replaced))
