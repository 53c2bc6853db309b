"""The original model with its quantized matrices, as floats: what a quantized result must agree with."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from fuser.graph.editing import Editor, constant_initializers, remove_dead
from fuser.passes.base import Job, Pass
from fuser.passes.findings import Findings
from fuser.passes.weights.candidate import StandIn
from matchers.graph.scopes import all_nodes


def put_in_place(model: ir.Model, job: Job, opening: Iterable[type[Pass]]) -> None:
    """`opening` are the passes that ran before the weights'. Only as many run as bring all readers out."""
    stand_ins, job = job.findings.stand_ins, replace(job, findings=Findings())
    with constant_initializers(model):
        for kind in opening:
            if len(_readers(model, stand_ins)) == len(stand_ins):
                break
            if kind.name not in job.skip:
                kind(job)(model)
        editor, replaced = Editor(model), []
        for stand_in, node in _readers(model, stand_ins):
            replaced.append(node.inputs[stand_in.index])
            node.replace_input_with(stand_in.index, editor.constant("quantized", stand_in.tensor))
        remove_dead((), filter(None, replaced))


def _readers(model: ir.Model, stand_ins: Sequence[StandIn]) -> list[tuple[StandIn, ir.Node]]:
    """Both are in running order, which tells apart the names that two branches share."""
    nodes: dict[tuple[str | None, str], list[ir.Node]] = {}
    for node in all_nodes(model):
        if node.outputs:
            nodes.setdefault((node.outputs[0].name, node.op_type), []).append(node)
    return [(each, found.pop(0)) for each in stand_ins if (found := nodes.get((each.output, each.op_type)))]
