"""The outputs of one node that has no body, from its attributes and what is known of its inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from matchers.graph.schemas import schema_of
from matchers.shapes import facts
from matchers.shapes.facts import UNKNOWN, Dim, Fact
from matchers.shapes.items import dims_from_shape_input, with_items

Inputs = Sequence[Fact | None]

_SHAPE_READERS = ("Reshape", "Expand", "ConstantOfShape")
# onnxruntime's operators whose first output has the type and shape of their first input.
_LIKE_FIRST_INPUT = {
    ("", "LayerNormalization"),
    *(("com.microsoft", op) for op in ("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "RotaryEmbedding")),
    *(("com.microsoft", f"Skip{kind}LayerNormalization") for kind in ("", "Simplified")),
}


def infer_node(node: ir.Node, attrs: Mapping[str, ir.Attr], inputs: Inputs, version: int) -> list[Fact]:
    """As many facts as are known, in the order of the outputs."""
    values = {name: attr.value for name, attr in attrs.items()}
    if node.domain == "":
        # An operator keeps its shapes in an opset newer than onnx knows, as it has in every one so far.
        version = min(version, onnx.defs.onnx_opset_version())
    schema = schema_of(node.domain, node.op_type, version)
    if schema is None:
        return _custom(node.domain, node.op_type, values, [fact or UNKNOWN for fact in inputs])
    if node.domain:
        return _by_schema(schema, node, attrs, inputs, version)
    if node.op_type in _SHAPE_READERS and inputs and inputs[-1] is not None and not inputs[-1].is_constant:
        # onnx would make a dimension for each element of the shape input, be there a billion.
        dtype = (inputs[0] or UNKNOWN).dtype
        if node.op_type == "ConstantOfShape":
            dtype = values["value"].dtype if "value" in values else ir.DataType.FLOAT
        return [Fact(dtype, dims_from_shape_input(node.op_type, inputs))]
    outputs = _by_schema(schema, node, attrs, inputs, version)
    return [with_items(node.op_type, values, inputs, output) for output in outputs]


def constant(attrs: Mapping[str, ir.Attr]) -> Fact:
    for attr in attrs.values():
        if attr.type == ir.AttributeType.TENSOR:
            return facts.of_tensor(attr.as_tensor())
        if attr.type in (ir.AttributeType.INT, ir.AttributeType.INTS):
            return facts.of_tensor(ir.Tensor(np.array(attr.value, np.int64)))
        if attr.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
            return facts.of_tensor(ir.Tensor(np.array(attr.value, np.float32)))
        if attr.type in (ir.AttributeType.STRING, ir.AttributeType.STRINGS):
            return Fact(ir.DataType.STRING, np.shape(attr.value))
    return UNKNOWN


def _by_schema(
    schema: onnx.defs.OpSchema, node: ir.Node, attrs: Mapping[str, ir.Attr], inputs: Inputs, version: int
) -> list[Fact]:
    known = {f"i{index}": fact for index, fact in enumerate(inputs) if fact is not None}
    proto = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=["" if fact is None else f"i{index}" for index, fact in enumerate(inputs)],
        output=["" if out.name == "" else f"o{index}" for index, out in enumerate(node.outputs)],
        attribute=[ir.serde.serialize_attribute(attr) for attr in attrs.values()],
    )
    if all(fact.dtype is not None or fact.container is not None for fact in known.values()):
        try:
            found = onnx.shape_inference.infer_node_outputs(
                schema,
                proto,
                {name: fact.type_proto() for name, fact in known.items()},
                {name: _tensor(fact) for name, fact in known.items() if fact.is_constant},
                opset_imports=[onnx.helper.make_opsetid(node.domain, version)],
            )
            return [facts.of_type_proto(found[name]) if name in found else UNKNOWN for name in proto.output]
        except (
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
            IndexError,
            RuntimeError,
            ValueError,
        ):
            pass  # The shapes stay unknown. Whether the node can run is for a runtime to say.
    if node.op_type == "Cast" and "to" in attrs:
        return [Fact(facts.dtype_numbered(attrs["to"].value), known.get("i0", UNKNOWN).dims)]
    bound = {
        formal.type_str: fact.dtype
        for formal, fact in zip(schema.inputs, inputs, strict=False)
        if fact is not None and fact.dtype is not None and formal.is_homogeneous
    }
    outputs = [Fact(bound.get(formal.type_str)) for formal in schema.outputs]
    if node.op_type == "Reshape" and len(inputs) == 2:
        return [outputs[0]._replace(dims=dims_from_shape_input("Reshape", inputs))]
    return outputs


def _tensor(fact: Fact) -> onnx.TensorProto:
    assert fact.dtype is not None
    return onnx.numpy_helper.from_array(fact.array().astype(fact.dtype.numpy()))


def _custom(domain: str, op: str, attrs: Mapping[str, Any], inputs: list[Fact]) -> list[Fact]:
    first, second, third = [*inputs, UNKNOWN, UNKNOWN, UNKNOWN][:3]
    if (domain, op) in _LIKE_FIRST_INPUT:
        return [Fact(first.dtype, first.dims)]
    if (domain, op) == ("", "SimplifiedLayerNormalization"):
        return [Fact(second.dtype, first.dims)]
    if (domain, op) == ("com.microsoft", "MatMulNBits"):
        return [_product(first.dtype or third.dtype, first, attrs.get("N"))]
    if (domain, op) == ("com.microsoft", "GatherBlockQuantized"):
        return [Fact(third.dtype, _gathered(first, second, attrs))]
    if (domain, op) == ("ai.fuser", "TiledMatMulNBits") and isinstance(attrs.get("N"), Sequence):
        return [_product(first.dtype, first, n) for n in attrs["N"]]
    if (domain, op) == ("ai.fuser", "TiledGather"):
        dims = None if second.dims is None else (*second.dims, _size(attrs.get("K")))
        return [Fact(facts.dtype_numbered(attrs.get("output_type")), dims)]
    return []


def _size(attribute: object) -> Dim:
    return attribute if isinstance(attribute, int) and attribute >= 0 else None


def _product(dtype: ir.DataType | None, activations: Fact, n: object) -> Fact:
    return Fact(dtype, (*activations.dims[:-1], _size(n)) if activations.dims else None)


def _gathered(data: Fact, indices: Fact, attrs: Mapping[str, Any]) -> tuple[Dim, ...] | None:
    axis, bits = attrs.get("gather_axis", 0), attrs.get("bits", 4)
    if not data.dims or indices.dims is None or not isinstance(axis, int) or bits not in (2, 4, 8):
        return None
    if not -len(data.dims) <= axis < len(data.dims):
        return None
    dims, axis = list(data.dims), axis % len(data.dims)
    if data.dtype in (ir.DataType.UINT8, None):
        # Bytes hold several codes each, along the last axis.
        dims[-1] = dims[-1] * (8 // int(bits)) if data.dtype and isinstance(dims[-1], int) else None
    return (*dims[:axis], *indices.dims, *dims[axis + 1 :])
