"""Which values are fixed when a model loads."""

from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from matchers.graph.ops import SAME_ORDER, op_of, operand


def tensor_in(attr: ir.Attr) -> ir.TensorProtocol | None:
    """`as_tensor` checks the value against a protocol, which takes longer than inferring a node."""
    return attr.value if attr.type == ir.AttributeType.TENSOR else None


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of an initializer or of a dense Constant node."""
    node = value.producer()
    if node is None:
        return value.const_value
    if op_of(node) != "Constant" or len(node.attributes) != 1 or "sparse_value" in node.attributes:
        return None
    (attr,) = node.attributes.values()
    return ir.convenience.get_const_tensor(value) if (tensor := tensor_in(attr)) is None else tensor


def constant_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """A Constant's tensor, or that of an initializer which no caller can override."""
    if value.is_graph_input():
        return None
    producer = value.producer()
    if producer is not None and any(attr.is_ref() for attr in producer.attributes.values()):
        return None
    return stored_tensor(value)


def fixed_array(value: ir.Value) -> NDArray[Any] | None:
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()


def sole_number(array: NDArray[Any] | None) -> float | None:
    """None unless the array holds exactly one element, and that is no text."""
    return None if array is None or array.size != 1 or array.dtype.kind in "OSU" else float(array.flat[0])


def origin(value: ir.Value) -> ir.Value:
    """The value whose elements these are, in the same order: a tied embedding is a Reshape of the head."""
    while (node := value.producer()) is not None and op_of(node) in SAME_ORDER:
        if (source := operand(node, 0)) is None:
            break
        value = source
    return value


def elements(value: ir.Value | None) -> NDArray[Any]:
    """The flat contents of an input whose origin is known to be constant."""
    array = None if value is None else fixed_array(origin(value))
    assert array is not None
    return array.reshape(-1)
