"""The original model with its quantized matrices, as floats: what a quantized result must agree with."""

from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from fuser.graph.editing import Editor, constant_initializers, remove_dead
from fuser.passes.base import Job, Pass
from fuser.passes.findings import Findings
from fuser.weights.candidate import NodeKey, node_keys


def put_in_place(model: ir.Model, job: Job, opening: Iterable[type[Pass]]) -> None:
    """`opening` are the passes that ran before the weights'. Only as many run as bring all readers out."""
    stand_ins, job = job.findings.stand_ins, replace(job, findings=Findings())
    with constant_initializers(model):
        for kind in opening:
            if _by_key(model).keys() >= {each.reader for each in stand_ins}:
                break
            if (kind.group or kind.name) not in job.skip:
                kind(job, job.findings.result()).run(model)
        editor, nodes, replaced = Editor(model), _by_key(model), []
        for stand_in in (each for each in stand_ins if each.reader in nodes):
            node, value = nodes[stand_in.reader], editor.constant("quantized", stand_in.tensor)
            if stand_in.picker and (gather := nodes.get(stand_in.picker)) is not None:
                value = editor.at(node).op(gather.op_type, value, gather.inputs[1])
            replaced.append(node.inputs[stand_in.index])
            node.replace_input_with(stand_in.index, value)
        remove_dead((), filter(None, replaced))


def _by_key(model: ir.Model) -> dict[NodeKey, ir.Node]:
    return {key: node for node, key in node_keys(model).items()}
