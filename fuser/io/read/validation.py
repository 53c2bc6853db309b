"""Refuses a model that is damaged, or that holds something which could not be written back."""

from collections.abc import Iterable
from typing import Any

import networkx as nx
import onnx

from fuser.errors import InvalidModel
from fuser.io.proto.walks import Scope, describe, scopes_within, subgraphs
from fuser.io.read.parsing import refuse_bad_text, refuse_unknown_fields
from matchers.graph.schemas import schema_of

_KINDS = onnx.AttributeProto
_VALUE_FIELDS = {
    _KINDS.FLOAT: "f",
    _KINDS.INT: "i",
    _KINDS.STRING: "s",
    _KINDS.TENSOR: "t",
    _KINDS.GRAPH: "g",
    _KINDS.SPARSE_TENSOR: "sparse_tensor",
    _KINDS.TYPE_PROTO: "tp",
    _KINDS.FLOATS: "floats",
    _KINDS.INTS: "ints",
    _KINDS.STRINGS: "strings",
    _KINDS.TENSORS: "tensors",
    _KINDS.GRAPHS: "graphs",
    _KINDS.SPARSE_TENSORS: "sparse_tensors",
    _KINDS.TYPE_PROTOS: "type_protos",
}
_VALUE_FIELD_NAMES = frozenset(_VALUE_FIELDS.values())
_SINGLE = onnx.defs.OpSchema.FormalParameterOption.Single
_GIVEN = -1


def check_fields(model: onnx.ModelProto) -> None:
    if model.training_info:
        raise InvalidModel(
            "its training_info cannot be carried over, because it may update the weights; "
            "export the model for inference"
        )
    pending: list[Any] = [model]
    while pending:
        message = pending.pop()
        refuse_unknown_fields(message)
        for field, value in message.ListFields():
            if field.message_type is None:
                refuse_bad_text(message, field, value)
                continue
            pending.extend(value if hasattr(value, "add") else [value])
            if field.name == "metadata_props":
                _check_metadata(value)
    if model.ir_version < 3:
        raise InvalidModel(f"its IR version is {model.ir_version}, and the oldest that can be read is 3")
    if not model.opset_import:
        raise InvalidModel("it imports no opset: it is truncated, or was not written whole")


def _check_metadata(entries: Any) -> None:
    seen: dict[str, str] = {}
    for entry in entries:
        if seen.setdefault(entry.key, entry.value) != entry.value:
            raise InvalidModel(f"the metadata key {entry.key!r} has two values, and one would be lost")


def check_nodes(model: onnx.ModelProto) -> None:
    """Past this, a standard node has the inputs and attributes of its schema."""
    local = {(function.domain, function.name) for function in model.functions}
    model_opsets = {entry.domain: entry.version for entry in model.opset_import}
    for root in (model.graph, *model.functions):
        in_function = isinstance(root, onnx.FunctionProto)
        opsets = model_opsets | {entry.domain: entry.version for entry in getattr(root, "opset_import", ())}
        for scope in scopes_within(root):
            for node in scope.node:
                if not node.domain and opsets.get("", 0) < 1:
                    raise InvalidModel(f"it imports no version of the standard opset for {describe(node)}")
                fault = _attribute_fault(node, in_function) if node.op_type else "has no operator"
                if fault is None and (node.domain, node.op_type) not in local:
                    fault = _schema_fault(node, opsets.get(node.domain, 0))
                if fault is not None:
                    raise InvalidModel(f"{describe(node)} {fault}")


def _attribute_fault(node: onnx.NodeProto, in_function: bool) -> str | None:
    seen = set()
    for attr in node.attribute:
        if attr.name in seen:
            return f"has two attributes named {attr.name!r}"
        seen.add(attr.name)
        if attr.ref_attr_name and not in_function:
            return f"refers to the attribute {attr.ref_attr_name!r} outside a function"
        filled = {field.name for field, _ in attr.ListFields()} & _VALUE_FIELD_NAMES
        if not attr.ref_attr_name and (attr.type not in _VALUE_FIELDS or filled - {_VALUE_FIELDS[attr.type]}):
            return f"has an attribute {attr.name!r} whose value is not of its stated type"
        if not attr.ref_attr_name and not filled and attr.type in (_KINDS.TENSOR, _KINDS.GRAPH):
            return f"has an attribute {attr.name!r} with no value"
    return None


def _schema_fault(node: onnx.NodeProto, version: int) -> str | None:
    schema = schema_of(node.domain, node.op_type, version)
    if schema is None:
        return None
    for kind, names, formals, least, most in (
        ("input", node.input, schema.inputs, schema.min_input, schema.max_input),
        ("output", node.output, schema.outputs, schema.min_output, schema.max_output),
    ):
        if not least <= len(names) <= most:
            return f"cannot have {len(names)} {kind}s in opset {version}"
        for name, formal in zip(names, formals, strict=False):
            if not name and formal.option == _SINGLE:
                return f"lacks its {kind} {formal.name!r}"
    given = {attr.name: attr.type for attr in node.attribute}
    attributes: dict[str, Any] = schema.attributes
    for name, expected in attributes.items():
        if name not in given and expected.required:
            return f"lacks its attribute {name!r}"
        if given.get(name, int(expected.type)) != int(expected.type):
            return f"needs its attribute {name!r} to be of type {expected.type.name}"
    if (node.domain, node.op_type) == ("", "Constant") and (
        len(given) != 1 or not given.keys() <= attributes.keys()
    ):
        return "needs exactly one value"
    return None


def sort_nodes(model: onnx.ModelProto) -> None:
    """It checks that each value has one writer, and that every reader can come after it."""
    roots: list[Scope] = [model.graph, *model.functions]
    for root in roots:
        for name, reader in _sort(root).items():
            raise InvalidModel(f"dangling input: {describe(reader)} reads {name!r}, which nothing provides")
    _refuse_recursion(model)


def _sort(scope: Scope) -> dict[str, onnx.NodeProto]:
    """Sort a scope and those inside it. Returns the names that it takes from outside, with a reader."""
    nodes = list(scope.node)
    writers = _writers(scope, nodes)
    captured: dict[str, onnx.NodeProto] = {}
    edges = []
    for index, node in enumerate(nodes):
        reads = dict.fromkeys(filter(None, node.input), node)
        for body in subgraphs(node):
            reads = _sort(body) | reads
        for name, reader in reads.items():
            if name not in writers:
                captured.setdefault(name, reader)
            elif writers[name] != _GIVEN:
                edges.append((writers[name], index))
    for name in _names(scope.output):
        if name not in writers:
            raise InvalidModel(f"dangling output: nothing in graph {scope.name!r} provides {name!r}")
    if any(writer >= reader for writer, reader in edges):
        dag: nx.DiGraph[int] = nx.DiGraph(edges)
        dag.add_nodes_from(range(len(nodes)))
        if (index_on_cycle := _on_a_cycle(dag)) is not None:
            raise InvalidModel(f"the graph has a cycle through {describe(nodes[index_on_cycle])}")
        del scope.node[:]
        scope.node.extend(nodes[index] for index in nx.lexicographical_topological_sort(dag))
    return captured


def _writers(scope: Scope, nodes: list[onnx.NodeProto]) -> dict[str, int]:
    given = {"inputs": _names(scope.input)}
    if isinstance(scope, onnx.GraphProto):
        given["initializers"] = [tensor.name for tensor in scope.initializer]
    writers: dict[str, int] = {}
    for kind, names in given.items():
        seen = set()
        for name in names:
            if not name:
                raise InvalidModel(f"one of the {kind} of graph {scope.name!r} has no name")
            if name in seen:
                raise InvalidModel(f"two {kind} are named {name!r}")
            seen.add(name)
            writers[name] = _GIVEN
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in writers:
                raise InvalidModel(f"{name!r} is defined twice, the second time by {describe(node)}")
            writers[name] = index
    return writers


def _names(ends: Iterable[str | onnx.ValueInfoProto]) -> list[str]:
    return [end if isinstance(end, str) else end.name for end in ends]


def _on_a_cycle(graph: "nx.DiGraph[int]") -> int | None:
    knots = [min(group) for group in nx.strongly_connected_components(graph) if len(group) > 1]
    return min([*knots, *nx.nodes_with_selfloops(graph)], default=None)


def _refuse_recursion(model: onnx.ModelProto) -> None:
    indices: dict[tuple[str, str, str], int] = {}
    for index, function in enumerate(model.functions):
        if indices.setdefault((function.domain, function.name, function.overload), index) != index:
            raise InvalidModel(f"two functions are named {function.name!r}")
    calls: nx.DiGraph[int] = nx.DiGraph()
    for index, function in enumerate(model.functions):
        keys = ((n.domain, n.op_type, n.overload) for scope in scopes_within(function) for n in scope.node)
        calls.add_edges_from((index, indices[key]) for key in keys if key in indices)
    if (caller := _on_a_cycle(calls)) is not None:
        raise InvalidModel(f"the functions have a cycle: {model.functions[caller].name!r} calls itself")
