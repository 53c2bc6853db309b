"""What inference knows about one value."""

from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

Dim = int | str | None
"""A size, the name of a size, or nothing known."""

MOST_ITEMS = 64
"""Only tensors this small can be shapes, axes or pads, so only theirs are followed."""
INTEGERS = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_FOLLOWED = (*INTEGERS, ir.DataType.FLOAT)


class Fact(NamedTuple):
    """Hashable, so that the many nodes which repeat another are inferred once."""

    dtype: ir.DataType | None = None
    dims: tuple[Dim, ...] | None = None
    items: tuple[Dim | float, ...] | None = None
    """The elements of a small tensor."""
    container: bytes | None = None
    """The serialized type of a sequence or an optional."""

    @property
    def is_constant(self) -> bool:
        return self.items is not None and all(isinstance(item, int | float) for item in self.items)

    def array(self) -> NDArray[Any]:
        assert self.items is not None and self.dims is not None
        return np.array(self.items, dtype=object).reshape([int(dim or 0) for dim in self.dims])

    def type_proto(self) -> onnx.TypeProto:
        if self.dtype is not None:
            return onnx.helper.make_tensor_type_proto(int(self.dtype), self.dims)
        proto = onnx.TypeProto()
        proto.ParseFromString(self.container or b"")
        return proto


UNKNOWN = Fact()


def of_tensor(tensor: ir.TensorProtocol) -> Fact:
    dims = tuple(tensor.shape.numpy())
    if tensor.dtype in _FOLLOWED and len(dims) <= 1 and tensor.size <= MOST_ITEMS:
        return Fact(tensor.dtype, dims, tuple(tensor.numpy().reshape(-1).tolist()))
    return Fact(tensor.dtype, dims)


def of_declaration(value: ir.Value) -> Fact:
    if isinstance(value.type, ir.SequenceType | ir.OptionalType):
        return Fact(container=ir.serde.serialize_value(value).type.SerializeToString())
    if not isinstance(value.type, ir.TensorType):
        return UNKNOWN
    dtype = value.type.dtype or None
    if value.shape is None:
        return Fact(dtype)
    return Fact(dtype, tuple(_dim(dim if isinstance(dim, int) else dim.value) for dim in value.shape))


def of_type_proto(proto: onnx.TypeProto) -> Fact:
    if proto.WhichOneof("value") is None:
        return UNKNOWN
    if not proto.HasField("tensor_type"):
        return Fact(container=proto.SerializeToString())
    tensor = proto.tensor_type
    dtype = dtype_numbered(tensor.elem_type)
    if not tensor.HasField("shape") or len(tensor.shape.dim) > MOST_ITEMS:
        return Fact(dtype)
    dims = (dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in tensor.shape.dim)
    return Fact(dtype, tuple(map(_dim, dims)))


def dtype_numbered(number: object) -> ir.DataType | None:
    return next((dtype for dtype in ir.DataType if dtype and dtype == number), None)


def _dim(dim: Dim) -> Dim:
    """Exporters write -1, or an empty name, for a size that they do not know."""
    return None if dim == "" or (isinstance(dim, int) and dim < 0) else dim


def either(a: Fact, b: Fact) -> Fact:
    """What holds for a value that is one of two."""
    if a == b:
        return a
    dtype = a.dtype if b.dtype in (a.dtype, None) else b.dtype if a.dtype is None else None
    if a.dims is None or b.dims is None or len(a.dims) != len(b.dims):
        return Fact(dtype)
    return Fact(dtype, tuple(x if x == y else None for x, y in zip(a.dims, b.dims, strict=True)))


def conflict(a: Fact, b: Fact) -> bool:
    if a.dtype is not None and b.dtype is not None and a.dtype != b.dtype:
        return True
    if a.dims is None or b.dims is None:
        return False
    return len(a.dims) != len(b.dims) or any(
        isinstance(x, int) and isinstance(y, int) and x != y for x, y in zip(a.dims, b.dims, strict=True)
    )
