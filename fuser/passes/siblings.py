"""Joins tiled products of one activation (Q/K/V, gate/up) into one node with several outputs.

They then share one quantization of the activations, and one parallel region.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fuser.formats import DOMAIN
from fuser.graph.editing import Editor, remove_dead
from fuser.layers.activation import operator as activation
from fuser.operators.lowbit import tiled_matmul
from fuser.passes.base import Pass
from fuser.storage.spool import Spool
from matchers.graph.constants import constant_tensor
from matchers.graph.scopes import all_graphs

# Memory follows the largest tensor, so joining stops here. Layers this large gain nothing by it.
LARGEST_JOINT_BYTES = 128 << 20


class JoinSiblings(Pass):
    name = "siblings"

    def run(self, model: ir.Model) -> bool:
        if not self.job.profile.tiled:
            return False
        editor, joined = Editor(model), []
        for graph in all_graphs(model):
            for family in _families(graph):
                joint = _join(editor, self.job.spool, family)
                for node in family:
                    self.job.findings.merged(node, joint, "merged with the products that share its input")
                joined += family
        remove_dead(joined)
        return bool(joined)


def _families(graph: ir.Graph) -> list[list[ir.Node]]:
    families: defaultdict[object, list[ir.Node]] = defaultdict(list)
    for node in graph:
        if tiled_matmul.OPERATOR.describes(node) and _owns_its_constants(node):
            alike = sorted((name, str(attr.value)) for name, attr in node.attributes.items() if name != "N")
            families[node.inputs[0], *alike].append(node)
    return [
        family
        for family in families.values()
        if len(family) > 1 and sum(_tensor(node, 1).nbytes for node in family) <= LARGEST_JOINT_BYTES
    ]


def _owns_its_constants(node: ir.Node) -> bool:
    """A weight that another node reads too would be stored twice."""
    stored = [value for value in node.inputs[1:] if value is not None]
    return len(stored[0].uses()) == 1 and all(constant_tensor(value) is not None for value in stored)


def _tensor(node: ir.Node, index: int) -> ir.TensorProtocol:
    value = node.inputs[index]
    tensor = None if value is None else constant_tensor(value)
    assert tensor is not None
    return tensor


def _is_gated(node: ir.Node) -> bool:
    return any(activation.OPERATOR.describes(reader) and slot == 1 for reader, slot in node.outputs[0].uses())


def _join(editor: Editor, spool: Spool, family: Sequence[ir.Node]) -> ir.Node:
    first = family[0]
    # A gate goes before the factor that it meets, as `combine` takes them in that order.
    family = sorted(family, key=_is_gated)
    patch = editor.at(first)
    widths = {node: node.attributes["N"].as_ints() for node in family}
    blobs = [_tensor(node, 1) for node in family]
    blob = spool.add((blob.numpy() for blob in blobs), ir.DataType.UINT8, [sum(blob.size for blob in blobs)])
    biases = {node: _tensor(node, 2).numpy() for node in family if len(node.inputs) > 2 and node.inputs[2]}
    bias = None
    if biases:
        dtype = next(iter(biases.values())).dtype
        parts = [biases.get(node, np.zeros(sum(widths[node]), dtype)) for node in family]
        bias = patch.constant("bias", np.concatenate(parts))
    outputs = [output for node in family for output in node.outputs]
    attributes = {**first.attributes, "N": [width for node in family for width in widths[node]]}
    inputs = [first.inputs[0], patch.constant("joint_weight", blob), bias]
    node = patch.node(first.op_type, inputs, attributes, domain=DOMAIN, outputs=len(outputs))
    patch.inherit(node)
    for old, new in zip(outputs, node.outputs, strict=True):
        patch.replace(old, new)
    return node
