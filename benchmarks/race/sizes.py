"""How many bytes a model keeps, and how many of them one decode step must read."""

from pathlib import Path

import onnx_ir as ir

_ROTARY_TABLES = (7, 8)  # among the inputs of GroupQueryAttention


def stored_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def weight_bytes(path: Path) -> int:
    """Of the initializers, without the tables in which a step only looks up a row."""
    return sum(
        value.const_value.nbytes
        for value in ir.load(path).graph.initializers.values()
        if value.const_value is not None and not _is_only_looked_up(value)
    )


def _is_only_looked_up(value: ir.Value) -> bool:
    return all(
        "Gather" in node.op_type
        or (node.op_type == "GroupQueryAttention" and index in _ROTARY_TABLES)
        or (node.op_type == "Reshape" and _is_only_looked_up(node.outputs[0]))
        for node, index in value.uses()
    )
