"""The outputs of one node that has no body, from its attributes and what is known of its inputs.

onnx's own inference only copies a named size from an input to an output. So the operators that do
arithmetic on sizes have rules here, and onnx is asked about all the others.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir

from matchers.graph.constants import tensor_in
from matchers.graph.ops import COMPARISONS
from matchers.graph.schemas import infer_outputs, schema_of
from matchers.shapes import facts
from matchers.shapes.call import Call, Rules, Unknown
from matchers.shapes.computing import COMPUTE_RULES
from matchers.shapes.facts import UNKNOWN, Fact
from matchers.shapes.items import with_items
from matchers.shapes.moves import LAYOUT_RULES

_OWN_RULES = LAYOUT_RULES | COMPUTE_RULES
# onnx would make a dimension for each element of their shape input, be there a billion.
_SHAPE_READERS = ("Reshape", "Expand", "ConstantOfShape")
# What a rule raises on a node that is invalid. Whether it can run is for a runtime to say.
_INVALID = (ValueError, TypeError, LookupError, ArithmeticError)


def infer_node(
    node: ir.Node, attrs: Mapping[str, ir.Attr], call: Call, version: int, rules: Rules
) -> Sequence[Fact]:
    """As many facts as are known, in the order of the outputs."""
    if (rule := rules.get((node.domain, node.op_type))) is not None:
        try:
            return rule(call)
        except Unknown:
            pass
        except _INVALID:
            call.disputed()
    if node.domain == "":
        # An operator keeps its shapes in an opset newer than onnx knows, as it has in every one so far.
        version = min(version, onnx.defs.onnx_opset_version())
    if (schema := schema_of(node.domain, node.op_type, version)) is None:
        return []
    if node.domain:
        return _by_schema(schema, node, attrs, call, version)
    outputs = _by_own_rule(call) if node.op_type in _OWN_RULES else None
    if outputs is None:
        outputs = _by_schema(schema, node, attrs, call, version)
    return [with_items(call, output, outputs[:index]) for index, output in enumerate(outputs)]


def is_known(node: ir.Node, version: int, rules: Rules) -> bool:
    return (node.domain, node.op_type) in rules or schema_of(node.domain, node.op_type, version) is not None


def constant(attrs: Mapping[str, ir.Attr]) -> Fact:
    for attr in attrs.values():
        if (tensor := tensor_in(attr)) is not None:
            return facts.of_tensor(tensor)
        if attr.type in (ir.AttributeType.INT, ir.AttributeType.INTS):
            return facts.of_tensor(ir.Tensor(np.array(attr.value, np.int64)))
        if attr.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
            return facts.of_tensor(ir.Tensor(np.array(attr.value, np.float32)))
        if attr.type in (ir.AttributeType.STRING, ir.AttributeType.STRINGS):
            return Fact(ir.DataType.STRING, np.shape(attr.value))
    return UNKNOWN


def attribute_key(attr: ir.Attr) -> Hashable:
    value = attr.value
    if (
        attr.type == ir.AttributeType.TENSOR
        and not value.dtype.is_string()
        and value.size <= facts.MOST_ITEMS
    ):
        return attr.name, value.dtype, value.shape.numpy(), value.tobytes()
    if attr.type in (ir.AttributeType.INTS, ir.AttributeType.FLOATS, ir.AttributeType.STRINGS):
        return attr.name, attr.type, tuple(value)
    return attr.name, attr.type, value if isinstance(value, int | float | str | bytes) else id(value)


def _by_own_rule(call: Call) -> list[Fact] | None:
    """None leaves the node to onnx."""
    dtype = call.input(1 if call.op == "Where" else 0).dtype
    if call.op in COMPARISONS:
        dtype = ir.DataType.BOOL
    elif call.op == "ConstantOfShape":
        dtype = call.attrs["value"].dtype if "value" in call.attrs else ir.DataType.FLOAT
    elif dtype is None and call.op in ("Add", "Sub", "Mul", "Div", "MatMul", "Concat"):
        dtype = call.input(1).dtype
    try:
        found = _OWN_RULES[call.op](call)
    except Unknown:
        return [Fact(dtype)] if call.op in _SHAPE_READERS else None
    except _INVALID:
        call.disputed()
        return [Fact(dtype)]
    types = [dtype, ir.DataType.INT64] if call.op == "MaxPool" else [dtype] * len(found)
    return [Fact(kind, facts.checked_dims(dims)) for kind, dims in zip(types, found, strict=False)]


def _by_schema(
    schema: onnx.defs.OpSchema, node: ir.Node, attrs: Mapping[str, ir.Attr], call: Call, version: int
) -> list[Fact]:
    given = [fact for fact in call.inputs if fact is not None]
    if all(fact.dtype is not None or fact.container is not None for fact in given):
        names = facts.Names()
        types = [None if fact is None else fact.type_proto(names) for fact in call.inputs]
        data = [fact.array() if fact is not None and fact.is_constant else None for fact in call.inputs]
        with suppress(ValueError):
            found = infer_outputs(node, attrs.values(), version, types, data)
            return [UNKNOWN if proto is None else facts.of_type_proto(proto, names) for proto in found]
        call.disputed()
    if node.op_type == "Cast" and "to" in attrs:
        return [Fact(facts.dtype_numbered(attrs["to"].value), call.input(0).dims)]
    bound = {
        formal.type_str: fact.dtype
        for formal, fact in zip(schema.inputs, call.inputs, strict=False)
        if fact is not None and fact.dtype is not None and formal.is_homogeneous
    }
    return [Fact(bound.get(formal.type_str)) for formal in schema.outputs]
