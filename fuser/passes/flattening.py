"""The `unflatten` pass: a low-bit product takes any rank, so it needs no Reshapes around it as a Gemm did.

[B, S, K] -> Reshape [B * S, K] -> product -> Reshape [B, S, N]      becomes      [B, S, K] -> product
"""

import onnx_ir as ir

from fuser.graph.editing import Editor, remove_dead
from fuser.passes.base import Pass
from fuser.registry import infer_shapes, is_product
from matchers.graph.dag import sole_reader
from matchers.graph.scopes import all_nodes
from matchers.layers.analysis import op_of, operands


class UnflattenProducts(Pass):
    name = "shapes"

    def run(self, model: ir.Model) -> bool:
        found = []
        for node in filter(is_product, all_nodes(model)):
            before, after = operands(node)[0].producer(), sole_reader(node.outputs[0])
            if before and after and len(node.outputs) == 1 and op_of(before) == op_of(after) == "Reshape":
                found.append((before, node, after))
        if not found:
            return False
        shapes, editor, dropped = infer_shapes(model), Editor(model), []
        dims = [
            [shapes.fact(x).dims for x in (a.inputs[0], a.outputs[0], b.outputs[0], c.outputs[0])]
            for a, b, c in found
        ]
        for (before, node, after), (x, flat, product, y) in zip(found, dims, strict=True):
            # A Reshape between two products can go with only one of them.
            if not before.outputs[0].uses():
                continue
            if x and flat and product and x[-1] == flat[-1] and y == (*x[:-1], product[-1]):
                node.replace_input_with(0, before.inputs[0])
                editor.at(after).replace(after.outputs[0], node.outputs[0])
                dropped += [before, after]
        remove_dead(dropped)
        return bool(dropped)
