"""Drops the value_info that the graph contradicts. onnxruntime trusts it, and fails or misbehaves."""

from collections.abc import Mapping

import onnx_ir as ir

from fuser.errors import InvalidModel
from fuser.registry import infer_shapes
from matchers.graph.scopes import all_graphs
from matchers.shapes import facts
from matchers.shapes.facts import UNKNOWN, Fact
from matchers.shapes.sizes import spelled


def drop_wrong_annotations(model: ir.Model) -> list[str]:
    """Returns the notes that say what was changed."""
    _check_defaults(model.graph)
    known = _undeclared_facts(model)
    dropped: list[ir.Value] = []
    unconfirmed = 0
    corrected: list[ir.Value] = []
    # An exporter derives each annotation from those before it, so below a wrong one, all that
    # inference cannot confirm goes too.
    suspect: set[ir.Value | None] = set()
    for graph in all_graphs(model):
        stored = [value for value in graph.initializers.values() if not value.is_graph_input()]
        for value in (*stored, *(output for node in graph for output in node.outputs)):
            declared, inferred = facts.of_declaration(value), known.get(value, UNKNOWN)
            producer = value.producer()
            if value.type is None and inferred.dtype and (producer is None or value.is_graph_output()):
                # Once the operators before it are custom ones, a runtime may not be able to tell.
                value.type = ir.TensorType(inferred.dtype)
            if producer is not None and not suspect.isdisjoint(producer.inputs):
                suspect.add(value)
            pinned = _pins(declared, inferred) and not value.is_graph_output()
            if wrong := facts.conflict(declared, inferred) or pinned:
                suspect.add(value)
            elif value not in suspect or value.is_graph_output() or _confirmed(declared, inferred):
                continue
            if value.is_graph_output() or producer is None:
                value.type = ir.TensorType(inferred.dtype or declared.dtype or ir.DataType.UNDEFINED)
                value.shape = None if inferred.dims is None else ir.Shape(map(spelled, inferred.dims))
            else:
                value.type, value.shape = None, None
            if wrong:
                (corrected if value.is_graph_output() else dropped).append(value)
            else:
                unconfirmed += 1
    notes = []
    if dropped:
        values = "1 value" if len(dropped) == 1 else f"{len(dropped)} values"
        notes.append(f"Dropped the wrong value_info of {values}, the first being {dropped[0].name!r}.")
    if unconfirmed:
        notes.append(f"Entries of value_info that follow from a wrong one, dropped unchecked: {unconfirmed}.")
    if corrected:
        names = ", ".join(repr(value.name) for value in corrected[:3]) + ", ..." * (len(corrected) > 3)
        notes.append(f"Corrected the declared type or shape of the graph's outputs: {names}.")
    return notes


def _undeclared_facts(model: ir.Model) -> Mapping[ir.Value, Fact]:
    """Without the declarations of unknown operators' outputs, which may be the wrong ones."""
    held = [(value, value.type, value.shape) for value in infer_shapes(model).opaque]
    for value, _, _ in held:
        value.type, value.shape = None, None
    known = infer_shapes(model).facts
    for value, kind, shape in held:
        value.type, value.shape = kind, shape
    return known


def _pins(declared: Fact, inferred: Fact) -> bool:
    """Whether a size that the inputs leave open is fixed, as after a batch axis was made dynamic."""
    pairs = zip(declared.dims or (), inferred.dims or (), strict=False)
    return any(isinstance(said, int) and isinstance(spelled(found), str) for said, found in pairs)


def _confirmed(declared: Fact, inferred: Fact) -> bool:
    if declared.dtype is not None and inferred.dtype is None:
        return False
    if declared.dims is None:
        return True
    return inferred.dims is not None and all(
        said == found
        for said, found in zip(declared.dims, inferred.dims, strict=True)
        if isinstance(said, int)
    )


def _check_defaults(graph: ir.Graph) -> None:
    """Here neither side can be taken as the right one."""
    for value in graph.inputs:
        if (tensor := value.const_value) is not None and facts.conflict(
            facts.of_declaration(value), facts.of_tensor(tensor)
        ):
            raise InvalidModel(f"input {value.name!r} and its initializer differ in type or shape")
