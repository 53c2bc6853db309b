"""The original model with its quantized matrices, as floats: what a quantized result must agree with."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fuser.contracts.outcomes import NodeKey, QuantizedMatrix
from fuser.graph.editing import Editor, constant_initializers, remove_dead
from fuser.passes.base import Job, Pass
from fuser.passes.findings import Findings
from fuser.storage.spool import Spool
from fuser.weights.float_matrix import FloatMatrix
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


def put_in_place(model: ir.Model, job: Job, opening: Iterable[type[Pass]]) -> None:
    """`opening` are the passes that ran before the weights'. Only as many run as bring all readers out."""
    stand_ins, job = job.findings.stand_ins, replace(job, findings=Findings())
    with constant_initializers(model):
        for kind in opening:
            if _by_key(model).keys() >= {each.reader for each in stand_ins}:
                break
            if (kind.group or kind.name) not in job.skip:
                kind(job, job.findings.result()).run(model)
        editor, nodes, replaced = Editor(model), _by_key(model), []
        for stand_in in (each for each in stand_ins if each.reader in nodes):
            node, value = nodes[stand_in.reader], editor.constant("quantized", stand_in.tensor)
            if stand_in.picker and (gather := nodes.get(stand_in.picker)) is not None:
                value = editor.at(node).op(gather.op_type, value, gather.inputs[1])
            replaced.append(node.inputs[stand_in.index])
            node.replace_input_with(stand_in.index, value)
        remove_dead((), filter(None, replaced))


def _by_key(model: ir.Model) -> dict[NodeKey, ir.Node]:
    return {key: node for node, key in node_keys(model).items()}
