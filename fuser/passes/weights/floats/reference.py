"""The original model with its quantized matrices, as floats: what a quantized result must agree with."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from fuser.graph.editing import Editor, constant_initializers, remove_dead
from fuser.passes.base import Job, Pass
from fuser.passes.findings import Findings
from fuser.passes.weights.candidate import NodeKey, StandIn, node_key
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
        editor, nodes, replaced = Editor(model), _by_key(model), []
        for stand_in, node in _readers(model, stand_ins):
            value = editor.constant("quantized", stand_in.tensor)
            for gather in nodes[stand_in.picker][:1] if stand_in.picker else ():
                value = editor.at(node).op(gather.op_type, value, gather.inputs[1])
            replaced.append(node.inputs[stand_in.index])
            node.replace_input_with(stand_in.index, value)
        remove_dead((), filter(None, replaced))


def _by_key(model: ir.Model) -> defaultdict[NodeKey, list[ir.Node]]:
    nodes: defaultdict[NodeKey, list[ir.Node]] = defaultdict(list)
    for node in all_nodes(model):
        nodes[node_key(node)].append(node)
    return nodes


def _readers(model: ir.Model, stand_ins: Sequence[StandIn]) -> list[tuple[StandIn, ir.Node]]:
    """Both are in running order, which tells apart the names that two branches share."""
    nodes = _by_key(model)
    return [(each, nodes[each.reader].pop(0)) for each in stand_ins if nodes[each.reader]]
