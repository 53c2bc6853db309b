"""What inference knows about one value."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from matchers.shapes.sizes import Dim

Dims = tuple[Dim, ...]

MOST_ITEMS = 64
"""Only tensors this small can be shapes, axes or pads, so only theirs are followed."""
INTEGERS = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_FOLLOWED = (*INTEGERS, ir.DataType.FLOAT)


class Names:
    """onnx knows an open size only by name, so each expression gets one for the time of a question."""

    def __init__(self) -> None:
        self._names: dict[Dim, str] = {}

    def name(self, size: Dim) -> int | str | None:
        if size is None or isinstance(size, int):
            return size
        return self._names.setdefault(size, f"d{len(self._names)}")

    def size(self, name: str) -> Dim:
        return next((size for size, given in self._names.items() if given == name), None)


class Fact(NamedTuple):
    """Hashable, so that the many nodes which repeat another are inferred once."""

    dtype: ir.DataType | None = None
    dims: Dims | None = None
    items: tuple[Dim | float, ...] | None = None
    """The elements of a small tensor."""
    container: bytes | None = None
    """The serialized type of a sequence or an optional."""

    @property
    def is_constant(self) -> bool:
        return self.items is not None and all(isinstance(item, int | float) for item in self.items)

    def array(self) -> NDArray[Any]:
        assert self.dtype is not None and self.items is not None and self.dims is not None
        return np.array(self.items, self.dtype.numpy()).reshape([int(dim or 0) for dim in self.dims])

    def type_proto(self, names: Names) -> onnx.TypeProto:
        if self.dtype is not None:
            dims = None if self.dims is None else [names.name(dim) for dim in self.dims]
            return onnx.helper.make_tensor_type_proto(int(self.dtype), dims)
        proto = onnx.TypeProto()
        proto.ParseFromString(self.container or b"")
        return proto


UNKNOWN = Fact()


def of_tensor(tensor: ir.TensorProtocol) -> Fact:
    dims = tuple(tensor.shape.numpy())
    # A Pad's sizes may come as a matrix of pairs.
    rank = 2 if tensor.dtype == ir.DataType.INT64 else 1
    if tensor.dtype in _FOLLOWED and len(dims) <= rank and tensor.size <= MOST_ITEMS:
        return Fact(tensor.dtype, dims, tuple(tensor.numpy().reshape(-1).tolist()))
    return Fact(tensor.dtype, dims)


def of_declaration(value: ir.Value) -> Fact:
    """With the sizes that are numbers. A name is only a hint."""
    if isinstance(value.type, ir.SequenceType | ir.OptionalType):
        return _shapeless(ir.serde.serialize_value(value).type)
    if not isinstance(value.type, ir.TensorType):
        return UNKNOWN
    dtype = value.type.dtype or None
    if value.shape is None:
        return Fact(dtype)
    return Fact(dtype, checked_dims([dim if isinstance(dim, int) else None for dim in value.shape]))


def _shapeless(container: onnx.TypeProto) -> Fact:
    """No runtime holds the tensors in a sequence to a declared shape."""
    inner = container
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if inner.HasField("tensor_type"):
        inner.tensor_type.ClearField("shape")
    return Fact(container=container.SerializeToString())


def declared_names(value: ir.Value) -> list[str | None]:
    return [None if isinstance(dim, int) else dim.value for dim in value.shape or ()]


def open_axes(fact: Fact) -> list[int]:
    return [axis for axis, size in enumerate(fact.dims or ()) if not isinstance(size, int)]


def of_type_proto(proto: onnx.TypeProto, names: Names) -> Fact:
    if proto.WhichOneof("value") is None:
        return UNKNOWN
    if not proto.HasField("tensor_type"):
        return Fact(container=proto.SerializeToString())
    tensor = proto.tensor_type
    dtype = dtype_numbered(tensor.elem_type)
    if not tensor.HasField("shape") or len(tensor.shape.dim) > MOST_ITEMS:
        return Fact(dtype)
    dims = [x.dim_value if x.HasField("dim_value") else names.size(x.dim_param) for x in tensor.shape.dim]
    return Fact(dtype, checked_dims(dims))


def dtype_numbered(number: object) -> ir.DataType | None:
    return next((dtype for dtype in ir.DataType if dtype and dtype == number), None)


def checked_dims(dims: Sequence[Dim]) -> Dims:
    """Exporters write -1 for a size that they do not know."""
    return tuple(None if isinstance(dim, int) and not 0 <= dim < 1 << 63 else dim for dim in dims)


def either(a: Fact, b: Fact) -> Fact:
    """What holds for a value that is one of two."""
    if a == b:
        return a
    if a.container is not None:
        return _shapeless(a.type_proto(Names()))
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


def sliced(fact: Fact, axis: int) -> tuple[Fact, Dim]:
    """One slice, and how many there are."""
    if fact.dims is None or not -len(fact.dims) <= axis < len(fact.dims):
        return Fact(fact.dtype), None
    axis %= len(fact.dims)
    return Fact(fact.dtype, fact.dims[:axis] + fact.dims[axis + 1 :]), fact.dims[axis]


def stacked(fact: Fact, axis: int, length: Dim) -> Fact:
    if fact.dims is None or not -len(fact.dims) - 1 <= axis <= len(fact.dims):
        return Fact(fact.dtype)
    axis %= len(fact.dims) + 1
    return Fact(fact.dtype, (*fact.dims[:axis], length, *fact.dims[axis:]))
