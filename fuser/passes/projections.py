"""The `projections` pass: on a stock target, one MatMulNBits and a Split give Q, K and V, or gate and up.

They then share one quantization of the activations, and one round of waking the threads.
"""

from collections.abc import Sequence

import onnx_ir as ir

from fuser.graph.editing import Editor, remove_dead
from fuser.layers.activation import operator as activation
from fuser.layers.attention import operator as attention
from fuser.operators.lowbit import matmul_nbits
from fuser.passes.base import Pass
from fuser.passes.siblings import LARGEST_JOINT_BYTES
from matchers.graph.constants import constant_tensor
from matchers.graph.scopes import all_nodes
from matchers.layers.analysis import operands

# Between a product and its attention there may be a Reshape, a norm, a rotary or a Clip.
_FARTHEST = 6


class JoinProjections(Pass):
    name = "attention"

    def run(self, model: ir.Model) -> bool:
        kinds = attention.OPERATOR, activation.OPERATOR
        readers = [node for node in all_nodes(model) if any(kind.describes(node) for kind in kinds)]
        if self.job.profile.tiled or not readers:
            return False
        editor, joined = Editor(model), []
        places = {node: place for place, node in enumerate(all_nodes(model))}
        for node in readers:
            family = list(dict.fromkeys(filter(None, map(_projection, operands(node)[:3]))))
            family = [each for each in family if _form(each) == _form(family[-1]) and each in places]
            tensors = [[constant_tensor(x) if x else None for x in each.inputs[1:]] for each in family]
            size = sum(tensor.nbytes for own in tensors for tensor in own if tensor)
            if len(family) > 1 and size <= LARGEST_JOINT_BYTES and len({each.graph for each in family}) == 1:
                self._join(editor, min(family, key=places.__getitem__), family, tensors)
                joined += family
        remove_dead(joined)
        return bool(joined)

    def _join(
        self,
        editor: Editor,
        first: ir.Node,
        family: Sequence[ir.Node],
        tensors: Sequence[Sequence[ir.TensorProtocol | None]],
    ) -> None:
        """Every stored input has the output columns on its first axis, so the parts follow one another."""
        patch, inputs = editor.at(first), [first.inputs[0]]
        for role, parts in zip(
            ("weight", "scales", "zero_points", "g_idx", "bias"), zip(*tensors, strict=True), strict=False
        ):
            stacked = None
            if parts[0] is not None:
                shape = [sum(part.shape[0] for part in parts), *parts[0].shape.numpy()[1:]]
                stacked = self.job.spool.add((part.numpy() for part in parts), parts[0].dtype, shape)
            inputs.append(None if stacked is None else patch.constant(f"joint_{role}", stacked))
        widths = [each.attributes["N"].as_int() for each in family]
        joint = patch.node(first.op_type, inputs, {**first.attributes, "N": sum(widths)}, domain=first.domain)
        patch.inherit(joint)
        for each, result in zip(family, patch.split(joint.outputs[0], widths), strict=True):
            patch.replace(each.outputs[0], result)
            self.job.findings.merged(each, joint, "merged with the products that share its input")


def _projection(value: ir.Value) -> ir.Node | None:
    """The MatMulNBits that a value comes from, if no other node reads its stored inputs."""
    for _ in range(_FARTHEST):
        if (node := value.producer()) is None or not operands(node) or len(node.outputs) > 1:
            return None
        if matmul_nbits.OPERATOR.describes(node):
            stored, has_g_idx = operands(node)[1:], len(node.inputs) > 4 and node.inputs[4] is not None
            return (
                node
                if not has_g_idx and all(constant_tensor(x) and len(x.uses()) == 1 for x in stored)
                else None
            )
        value = operands(node)[0]
    return None


def _form(node: ir.Node) -> object:
    tensors = (constant_tensor(value) if value else None for value in node.inputs[1:])
    attributes = {name: attr.value for name, attr in node.attributes.items() if name != "N"}
    return (
        node.inputs[0],
        attributes,
        [tensor and (tensor.dtype, tensor.shape.numpy()[1:]) for tensor in tensors],
    )
