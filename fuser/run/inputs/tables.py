"""The sizes that a model's weights set for its inputs: the rows of a table, the depth of a product."""

import onnx_ir as ir

from fuser.run.inputs.attention import slots
from fuser.run.inputs.flow import CARRIERS, PICKERS, Flow, scalar

_GATHERS = frozenset({"Gather", "GatherBlockQuantized", "TiledGather"})
_STILL_INDICES = CARRIERS | PICKERS | {"Clip", "Concat", "Min", "Where"}
# The tables of words, segments and positions that this operator's inputs index.
_EMBEDDING_SLOTS = {0: 2, 1: 4, 8: 3}


def table_rows(value: ir.Value, flow: Flow, offsets: int = 2) -> int | None:
    """How many different indices every table that this value indexes can take."""
    found = []
    for node, slot in flow.readers(value, _STILL_INDICES):
        if node.op_type in _GATHERS and slot == 1:
            found.append(_rows(node, flow))
        elif node.op_type == "TiledStackMatMul" and slot == 2:
            found.append(node.attributes.get_int("matrices"))
        elif node.op_type == "EmbedLayerNormalization" and slot in _EMBEDDING_SLOTS:
            found.append(flow.size(node.inputs[_EMBEDDING_SLOTS[slot]], 0))
        elif node.op_type == "Add" and offsets and (offset := scalar(node.inputs[1 - slot])) is not None:
            rows = table_rows(node.outputs[0], flow, offsets - 1)
            found.append(rows and max(rows - int(offset), 1))
    return min(filter(None, found), default=None)


def _rows(gather: ir.Node, flow: Flow) -> int | None:
    if gather.op_type == "TiledGather":
        return next(iter(gather.attributes.get_ints("N", [])), None)
    axis = gather.attributes.get_int("axis" if gather.op_type == "Gather" else "gather_axis", 0)
    return flow.size(gather.inputs[0], axis)


def vocabulary(graph: ir.Graph) -> int | None:
    for output in graph.outputs:
        if "logits" in (output.name or "") and output.shape and len(output.shape) == 3:
            return size if isinstance(size := output.shape[-1], int) and size > 0 else None
    return None


def input_dims(value: ir.Value, flow: Flow) -> tuple[int | str | None, ...] | None:
    """The declared shape, with the sizes that a node reading the input directly leaves no choice in."""
    if value.shape is None:
        return None
    dims = [(None if dim < 0 else dim) if isinstance(dim, int) else dim.value for dim in value.shape]
    for node, slot in value.uses():
        axis = 1 if node.op_type == "Conv" else len(dims) - 1
        if slot == 0 and 0 <= axis < len(dims) and not isinstance(dims[axis], int):
            dims[axis] = _depth(node, flow) or dims[axis]
        if node.op_type == "GroupQueryAttention" and slot in slots(node).pasts and len(dims) == 4:
            for axis, size in zip((1, 3), _heads(node, flow), strict=True):
                dims[axis] = dims[axis] if isinstance(dims[axis], int) else size or dims[axis]
    return tuple(dims)


def _heads(node: ir.Node, flow: Flow) -> tuple[int, int]:
    """The number of heads in the cache, and the size of each."""
    heads, cached = (node.attributes.get_int(name, 0) for name in ("num_heads", "kv_num_heads"))
    if node.inputs[1] is None:  # the first input holds the keys and the values too
        heads += 2 * cached
    return cached, (flow.size(node.inputs[0], -1) or 0) // max(heads, 1)


def _depth(node: ir.Node, flow: Flow) -> int | None:
    """The channels that a Conv takes, or the K of a product."""
    if node.op_type == "Conv":
        return (flow.size(node.inputs[1], 1) or 0) * node.attributes.get_int("group", 1)
    if node.op_type == "MatMul":
        return flow.size(node.inputs[1], -2)
    return node.attributes.get_int("K") if "MatMul" in node.op_type else None
