"""Lets go of the chains that were fused, where something still reads their type or their shape.

CastLike(x, chain)  ->  Cast(x)        Shape(chain), Size(chain)  ->  Constant
"""

import onnx_ir as ir

from fuser.graph.editing import Editor, remove_dead
from fuser.passes.base import Pass
from fuser.registry import infer_shapes
from matchers.graph.constants import stored_tensor
from matchers.graph.dag import Dag
from matchers.graph.scopes import all_nodes
from matchers.lazy.cone import constant_array

_READERS = ("CastLike", "Shape", "Size")


class ReleaseChains(Pass):
    name = "release"

    def run(self, model: ir.Model) -> bool:
        if not any(outcome.gives for outcome in self.job.findings.weights):
            return False
        readers = [node for node in all_nodes(model) if node.op_type in _READERS and not node.domain]
        if not readers:
            return False
        dag, editor = Dag(model, infer_shapes(model).types), Editor(model)
        readers = [node for node in readers if _reads_a_chain(dag, node)]
        # All is read before anything is written, since the DAG describes the model as it was.
        results = {
            node: constant_array(dag, node.outputs[0], most=64) for node in readers if len(node.inputs) == 1
        }
        types = {
            node: dag.dtype(node.inputs[1]) for node in readers if node not in results and node.inputs[1]
        }
        for node in readers:
            patch = editor.at(node)
            if (dtype := types.get(node)) is not None:
                new = patch.node("Cast", [node.inputs[0]], {**node.attributes, "to": int(dtype)})
                patch.inherit(new)
                patch.replace(node.outputs[0], new.outputs[0])
            elif (array := results.get(node)) is not None:
                patch.replace(node.outputs[0], patch.op("Constant", value=ir.tensor(array)))
        remove_dead(readers)
        return bool(readers)


def _reads_a_chain(dag: Dag, node: ir.Node) -> bool:
    data, read = node.inputs[0], node.inputs[-1]
    if data is None or read is None or not dag.is_stored(read):
        return False
    if node.op_type == "CastLike":
        return read.producer() is not None and not dag.is_stored(data)
    # What has no other reader is only stored or computed for its shape.
    return stored_tensor(read) is None or all(reader.op_type in _READERS for reader in read.consumers())
