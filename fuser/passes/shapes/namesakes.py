"""Declares apart the sizes that share a name, but need not be equal.

Exporters call the first axis of every input `batch`, though positions of one row serve any batch.
onnxruntime gives one buffer in turn to values whose sizes have the same names, and fails if the sizes
differ. In the original a computed Reshape may have hidden the names from it, so it finds more of them
once that is folded. The inputs and outputs keep their names.
"""

from itertools import count

import onnx_ir as ir

from fuser.passes.shapes.branches import sources_of
from fuser.registry import infer_shapes
from matchers.graph.scopes import all_nodes
from matchers.layers.analysis import operands
from matchers.shapes import facts, sizes
from matchers.shapes.sizes import Dim


def separate_namesakes(model: ir.Model) -> None:
    """The first axis of a name keeps it. Any other gets its own, which a runtime then hands on."""
    given = [name for value in model.graph.inputs for name in facts.declared_names(value) if name]
    if len(given) == len(set(given)):
        return
    shapes, values = infer_shapes(model), [y for node in all_nodes(model) for y in node.outputs]
    first: dict[str | None, Dim] = {}
    for value in model.graph.inputs:
        for name, size in zip(facts.declared_names(value), shapes.fact(value).dims or (), strict=False):
            first.setdefault(name, size)
    hidden = sources_of(model, shapes.disputed)  # A declaration would tell the runtime their ranks.
    renamed: list[tuple[ir.Value, int, Dim]] = []

    def dims_of(value: ir.Value) -> list[Dim]:
        return list(map(sizes.usual, shapes.fact(value).dims or ()))

    for value in (value for value in values if value.producer() not in hidden):
        dims, node, dtype = dims_of(value), value.producer(), shapes.fact(value).dtype
        apart = [isinstance(said := sizes.spelled(x), str) and first[said] != x for x in dims]
        if not any(apart) or value.is_graph_output() or not value.name or node is None or dtype is None:
            continue
        inner = [x for x in operands(node) if not x.is_graph_input() and not x.is_graph_output()]
        inherited = {size for x in inner for size in dims_of(x)}
        declared = list(value.shape) if value.shape and len(value.shape) == len(dims) else None
        if declared or any(new and size not in inherited for new, size in zip(apart, dims, strict=True)):
            axes = zip(apart, declared or [ir.SymbolicDim(None)] * len(dims), strict=True)
            value.type = ir.TensorType(dtype)
            value.shape = ir.Shape([None if new else old for new, old in axes])
            renamed += [(value, axis, size) for axis, size in enumerate(dims) if apart[axis]]
    # The names that an earlier run gave are free again by now, so each size gets the same one.
    taken = {*given, *(name for value in values for name in facts.declared_names(value))}
    numbers, names = count(1), dict[Dim, str]()
    for value, axis, size in renamed:
        while size not in names:
            if (name := f"n{next(numbers)}") not in taken:  # Short, as many values may declare it.
                names[size] = name
        assert value.shape is not None
        value.shape[axis] = names[size]
