"""Puts rounded matrices back into a model as floats: what a quantized result must agree with."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from fuser.contracts.outcomes import NodeKey, QuantizedMatrix
from fuser.graph.editing import Editor, remove_dead
from fuser.storage.spool import Spool
from fuser.weights.sources import FloatMatrix
from matchers.graph.scopes import all_nodes
from matchers.lazy.expr import Array, Shape, Window
from matchers.weights.consumers.use import Site, Use
from matchers.weights.levels import Rows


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
    matrix: FloatMatrix, rounded: Rows, keys: Mapping[ir.Node, NodeKey], spool: Spool
) -> QuantizedMatrix:
    """The rounded weight in the matrix's own type and shape: what a quantized result must agree with."""
    shape, (reader, index, picker) = matrix.chain.root.shape, place_of(matrix.site)
    rows = rounded(Window(0, 0, matrix.n)).astype(matrix.dtype.numpy())
    tensor = spool.add(as_read(rows, matrix.use, shape), matrix.dtype, shape)
    return QuantizedMatrix(keys[reader], index, tensor, None if picker is None else keys[picker])


def place_of(site: Site) -> tuple[ir.Node, int, ir.Node | None]:
    """The node and the input that take the matrix, and for a stack the Gather that picks from it first."""
    picker = None if site.route is None else next(iter(site.route.nodes))
    carried = None if site.batch is None else site.node.inputs[site.index]
    if carried is not None and (expand := carried.producer()) is not None:
        return expand, 0, picker
    return site.node, site.index, picker


def as_read(matrix: Array, use: Use, shape: Shape) -> Array:
    """[n, k] in the shape in which its reader takes it."""
    axes = (*use.n_axes, *use.k_axes)
    moved = matrix.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))
    repeats = tuple(axis for axis in range(len(shape)) if axis not in axes)
    return np.broadcast_to(np.expand_dims(moved, repeats), shape)


def has_readers(model: ir.Model, matrices: Iterable[QuantizedMatrix]) -> bool:
    return set(node_keys(model).values()) >= {each.reader for each in matrices}


def put_in_place(model: ir.Model, matrices: Iterable[QuantizedMatrix]) -> None:
    editor, nodes, replaced = Editor(model), {key: node for node, key in node_keys(model).items()}, []
    for matrix in (each for each in matrices if each.reader in nodes):
        node, value = nodes[matrix.reader], editor.constant("quantized", matrix.tensor)
        if matrix.picker and (gather := nodes.get(matrix.picker)) is not None:
            value = editor.at(node).op(gather.op_type, value, gather.inputs[1])
        replaced.append(node.inputs[matrix.index])
        node.replace_input_with(matrix.index, value)
    remove_dead((), filter(None, replaced))
