"""Keeps apart the values, and the sizes, that share a name, and declares what a runtime cannot infer."""

from collections import ChainMap
from collections.abc import Iterator
from itertools import count

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.graph.editing import Editor
from fuser.registry import infer_shapes
from matchers.graph.ops import op_of, operands
from matchers.graph.scopes import all_nodes, bodies, upstream
from matchers.shapes import facts, sizes
from matchers.shapes.sizes import Dim


class RenameHidingValues(Pass):
    """Renames each value of a body whose name hides an outer value that the body reads.

    A body may reuse a name from outside. Once a pass makes it read the outer value of that name, the file
    could no longer tell the two apart.
    """

    def run(self, model: ir.Model) -> PassResult:
        hiding = dict.fromkeys(
            value for node in model.graph for body in bodies(node) for value in _hiding(body, ChainMap())
        )
        if not hiding:
            return PassResult()
        editor = Editor(model)
        for value in hiding:
            value.name = editor.fresh(f"{value.name}/inner")
        return PassResult(True)


def _hiding(body: ir.Graph, around: ChainMap[str | None, ir.Value]) -> Iterator[ir.Value]:
    own = (*body.inputs, *body.initializers.values(), *(y for node in body for y in node.outputs))
    scopes = around.new_child({value.name: value for value in own})
    for node in body:
        for value in operands(node):
            for scope in scopes.maps:
                if (other := scope.get(value.name)) is value:
                    break
                if other is not None:
                    yield other
        for inner in bodies(node):
            yield from _hiding(inner, scopes)


class DeclareScans(Pass):
    """Declares the rank of what a Scan's body gives.

    onnxruntime runs no Scan without that, and can no longer infer it behind a fused node.
    """

    def run(self, model: ir.Model) -> PassResult:
        scans = [node for node in all_nodes(model) if op_of(node) == "Scan"] if self.earlier.changed else []
        bare = [y for node in scans for body in bodies(node) for y in body.outputs if y.shape is None]
        found = map(infer_shapes(model).fact, bare) if bare else ()
        for value, fact in zip(bare, found, strict=True):
            if fact.dtype is not None and fact.dims is not None:
                value.type, value.shape = ir.TensorType(fact.dtype), ir.Shape([None] * len(fact.dims))
        return PassResult(any(value.shape is not None for value in bare))


class RenameUnequalSizes(Pass):
    """Declares apart the sizes that share a name, but need not be equal.

    Exporters call the first axis of every input `batch`, though positions of one row serve any batch.
    onnxruntime gives one buffer in turn to values whose sizes have the same names, and fails if the sizes
    differ. In the original a computed Reshape may have hidden the names from it, so it finds more of them
    once that is folded. The inputs and outputs keep their names, and so does the first axis of a name. Any
    other gets its own, which a runtime then hands on.
    """

    def run(self, model: ir.Model) -> PassResult:
        return PassResult(self.earlier.changed and _rename_sizes(model))


def _rename_sizes(model: ir.Model) -> bool:
    given = [name for value in model.graph.inputs for name in facts.declared_names(value) if name]
    if len(given) == len(set(given)):
        return False
    shapes, values = infer_shapes(model), [y for node in all_nodes(model) for y in node.outputs]
    first: dict[str | None, Dim] = {}
    for value in model.graph.inputs:
        for name, size in zip(facts.declared_names(value), shapes.fact(value).dims or (), strict=False):
            first.setdefault(name, size)
    hidden = upstream(model, shapes.disputed)  # A declaration would tell the runtime their ranks.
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
    return bool(renamed)
