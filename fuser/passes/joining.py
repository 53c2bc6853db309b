"""Joins the low-bit products of one activation (Q/K/V, gate/up) into one.

They then share one quantization of the activations, and one round of waking the threads.
"""

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.graph.editing import Editor, remove_dead
from matchers.graph.constants import constant_tensor
from matchers.graph.scopes import all_nodes

# Memory follows the largest tensor, so joining stops here. Layers this large gain nothing by it.
_LARGEST_JOINT_BYTES = 128 << 20


class JoinProducts(Pass):
    def run(self, model: ir.Model) -> PassResult:
        backend, editor, joined = self.job.backend.joins, Editor(model), {}
        places = {node: place for place, node in enumerate(all_nodes(model))}
        for family in backend.families(model):
            tensors = [[constant_tensor(x) if x else None for x in node.inputs[1:]] for node in family]
            if len(family) < 2 or sum(x.nbytes for own in tensors for x in own if x) > _LARGEST_JOINT_BYTES:
                continue
            patch = editor.at(min(family, key=places.__getitem__))
            joint, results = backend.join(patch, self.job.spool, family, tensors)
            patch.inherit(joint)
            for old, new in zip((y for node in family for y in node.outputs), results, strict=True):
                patch.replace(old, new)
            joined.update(dict.fromkeys(family, joint))
        remove_dead(joined)
        merged = dict.fromkeys(joined, "merged with the products that share its input")
        return PassResult(bool(joined), replaced_by=joined, merged=merged)
