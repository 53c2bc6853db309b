"""How messages name a node."""

import onnx_ir as ir


def describe(node: ir.Node) -> str:
    if node.name:
        return f"{node.op_type} node {node.name!r}"
    return f"{node.op_type} node of output {node.outputs[0].name!r}" if node.outputs else node.op_type


def name_of(item: ir.Node | ir.Value) -> str:
    if item.name or isinstance(item, ir.Value):
        return item.name or ""
    return next((value.name for value in item.outputs if value.name), item.op_type)
