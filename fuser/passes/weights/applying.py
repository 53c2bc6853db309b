"""Carries the decisions out."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, remove_dead
from fuser.passes.siblings import join_siblings
from fuser.passes.weights.decision import Context, Decision
from fuser.passes.weights.describe import new_steps
from fuser.passes.weights.writing.rewriter import Rewriter
from fuser.results.report import WeightReport
from matchers.graph.dag import Dag
from matchers.graph.scopes import all_nodes


def apply_all(context: Context, decisions: Sequence[Decision]) -> list[WeightReport]:
    """The DAG describes the model no longer when this returns."""
    model = context.dag.model
    editor = Editor(model)
    rewriter = Rewriter(editor, context.profile)
    if any(decision.fusion for decision in decisions):
        _unhook_type_readers(context.dag, editor, rewriter)
    written: dict[Decision, list[ir.Node]] = {}
    for decision in decisions:
        if decision.fusion is not None:
            written[decision] = rewriter.apply(decision.fusion)
        elif decision.mend is not None:
            patch = editor.at(decision.node)
            rewriter.take_over(patch, decision.node.outputs[0], decision.mend(patch))
            written[decision] = patch.nodes
    remove_dead(rewriter.replaced)
    shapes = {node: array for decision in decisions for node, array in decision.shapes.items()}
    for node, array in shapes.items():
        if node.graph is not None:
            patch = editor.at(node)
            rewriter.take_over(patch, node.outputs[0], patch.op("Constant", value=ir.tensor(array)))
    remove_dead(list(shapes))

    reports = {decision: decision.report for decision in decisions}
    for decision, nodes in written.items():
        replaced = decision.fusion.epilogue.output if decision.fusion else decision.node.outputs[0]
        reports[decision] = replace(decision.report, result=new_steps(nodes, replaced, context.dag))
    if context.profile.tiled:
        joint = join_siblings(Editor(model), context.spool)
        for decision, report in reports.items():
            if any(node in joint for node in written.get(decision, [decision.node])):
                status = "rewritten" if report.status == "kept" else report.status
                moves = (*report.moves, "one node with the other products of its input")
                reports[decision] = replace(report, status=status, moves=moves)
    elif written and not any(node.domain == DOMAIN for node in all_nodes(model)):
        model.opset_imports.pop(DOMAIN, None)
    return list(reports.values())


def _unhook_type_readers(dag: Dag, editor: Editor, rewriter: Rewriter) -> None:
    """`CastLike(activations, weight)` wants only the weight's type, and would keep its chain alive."""
    for node in dag.graph:
        if node.op_type != "CastLike" or node.domain or len(node.inputs) != 2:
            continue
        data, like = node.inputs
        if data is None or like is None or dag.is_stored(data) or not dag.is_stored(like):
            continue
        if like.producer() is not None and (dtype := dag.dtype(like)) is not None:
            patch = editor.at(node)
            cast = patch.node("Cast", [node.inputs[0]], {**node.attributes, "to": int(dtype)})
            patch.inherit(cast)
            rewriter.take_over(patch, node.outputs[0], cast.outputs[0])
