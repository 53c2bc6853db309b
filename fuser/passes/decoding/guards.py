"""Nodes that make a run fail where onnxruntime-genai would otherwise get a wrong answer."""

from collections.abc import Mapping

import onnx_ir as ir

from fuser.graph.editing import Patch
from matchers.graph.regions import reads_only_shape


def refuse(patch: Patch, value: ir.Value, faults: Mapping[str, ir.Value]) -> None:
    """For each fault, `value` passes through a Gather, which fails unless the fault's entries are all zero.

    The Gather is named after the fault, because that is what onnxruntime's error shows.
    """
    uses = [x for x in value.uses() if not reads_only_shape(x.node) and x.node not in patch.nodes]
    length = patch.size(value, 0)
    for name, fault in faults.items():
        amount = patch.op("ReduceSum", patch.cast(fault, ir.DataType.INT64), keepdims=0)
        rows = patch.op("Add", patch.count(length), patch.op("Mul", amount, length))
        gate = patch.node("Gather", [value, rows], {})
        gate.name, value = name, gate.outputs[0]
    for node, index in uses:
        node.replace_input_with(index, value)
