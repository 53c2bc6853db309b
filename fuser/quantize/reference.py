"""The original model with its quantized matrices, as floats: what a quantized result must agree with."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from fuser.contracts.outcomes import NodeKey, QuantizedMatrix
from fuser.graph.editing import Editor, remove_dead
from fuser.storage.spool import Spool
from fuser.weights.sources.floats import FloatMatrix
from matchers.graph.scopes import all_nodes
from matchers.lazy.expr import Window
from matchers.weights.weight import Weight


def node_keys(model: ir.Model) -> dict[ir.Node, NodeKey]:
    """What each node is known by in another copy of its model. Names that branches share count up."""
    keys: dict[ir.Node, NodeKey] = {}
    seen: Counter[tuple[str, str | None]] = Counter()
    for node in all_nodes(model):
        name = node.op_type, node.outputs[0].name if node.outputs else None
        keys[node] = (*name, seen[name])
        seen[name] += 1
    return keys


def as_floats(
    matrix: FloatMatrix, weight: Weight, keys: Mapping[ir.Node, NodeKey], spool: Spool
) -> QuantizedMatrix:
    """The rounded weight in the matrix's own type and shape."""
    site, shape, axes = matrix.site, matrix.chain.root.shape, (*matrix.use.n_axes, *matrix.use.k_axes)
    rows = weight.dequantized(Window(0, 0, weight.n)).astype(matrix.dtype.numpy())
    moved = rows.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))
    repeats = tuple(axis for axis in range(len(shape)) if axis not in axes)
    tensor = spool.add(np.broadcast_to(np.expand_dims(moved, repeats), shape), matrix.dtype, shape)
    reader, index = site.node, site.index
    if site.batch is not None and (carried := reader.inputs[index]) is not None:
        reader, index = carried.producer() or reader, 0
    picker = None if site.route is None else keys[next(iter(site.route.nodes))]
    return QuantizedMatrix(keys[reader], index, tensor, picker)


def has_readers(model: ir.Model, matrices: Iterable[QuantizedMatrix]) -> bool:
    return _by_key(model).keys() >= {each.reader for each in matrices}


def put_in_place(model: ir.Model, matrices: Iterable[QuantizedMatrix]) -> None:
    editor, nodes, replaced = Editor(model), _by_key(model), []
    for matrix in (each for each in matrices if each.reader in nodes):
        node, value = nodes[matrix.reader], editor.constant("quantized", matrix.tensor)
        if matrix.picker and (gather := nodes.get(matrix.picker)) is not None:
            value = editor.at(node).op(gather.op_type, value, gather.inputs[1])
        replaced.append(node.inputs[matrix.index])
        node.replace_input_with(matrix.index, value)
    remove_dead((), filter(None, replaced))


def _by_key(model: ir.Model) -> dict[NodeKey, ir.Node]:
    return {key: node for node, key in node_keys(model).items()}
