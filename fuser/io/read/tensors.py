"""Checks each tensor of an input, and gives a private one in its place, which is read only on demand."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from fuser.errors import FuserError, InvalidModel, root_cause
from fuser.io.proto.walks import Placeholders
from fuser.io.read.external import DataFiles
from fuser.storage.tensors import Payload, SparseTensor, StoredTensor, payload_of, raw_size

_TYPED_FIELDS = ("float_data", "int32_data", "string_data", "int64_data", "double_data", "uint64_data")
_KNOWN_TYPES = (frozenset(map(int, ir.DataType)) & frozenset(onnx.TensorProto.DataType.values())) - {0}
# numpy's limits, which bind even where another dimension is zero.
_HIGHEST_RANK = 64
_MOST_ELEMENTS = 1 << 58


class TensorReader:
    def __init__(self, payloads: Placeholders[Payload], files: DataFiles) -> None:
        self._payloads = payloads
        self._files = files

    def dense(self, name: str, proto: onnx.TensorProto) -> ir.TensorProtocol:
        dtype, dims = _form(name, proto.data_type, list(proto.dims))
        if proto.HasField("segment"):
            raise InvalidModel(f"tensor {name!r} is stored in segments, which cannot be carried over")
        own_name, doc_string = proto.name or None, proto.doc_string or None
        props = {entry.key: entry.value for entry in proto.metadata_props}
        if dtype == ir.DataType.STRING:
            _check_count(name, proto, "string_data", math.prod(dims))
            texts, shape = list(proto.string_data), ir.Shape(dims)
            return ir.StringTensor(
                texts, shape=shape, name=own_name, doc_string=doc_string, metadata_props=props
            )
        payload = self._payload(name, proto, dtype, dims)
        return StoredTensor(payload, dtype, dims, name=own_name, doc_string=doc_string, metadata_props=props)

    def sparse(self, name: str, proto: onnx.SparseTensorProto) -> SparseTensor:
        dtype, dims = _form(name, proto.values.data_type, list(proto.dims))
        if dtype == ir.DataType.STRING:
            raise InvalidModel(f"sparse tensor {name!r} holds strings, which cannot be carried over")
        values, indices = self.dense(name, proto.values), self.dense(name, proto.indices)
        count = values.size
        if indices.dtype != ir.DataType.INT64 or indices.shape not in ([count], [count, len(dims)]):
            raise InvalidModel(f"the indices of sparse tensor {name!r} do not match its values")
        places = indices.numpy()
        bounds = math.prod(dims) if places.ndim == 1 else np.array(dims)
        if ((places < 0) | (places >= bounds)).any():
            raise InvalidModel(f"sparse tensor {name!r} has an index outside its shape")
        if places.ndim == 2:
            places = places @ np.array([math.prod(dims[axis + 1 :]) for axis in range(len(dims))], np.int64)
        own = onnx.SparseTensorProto(
            values=ir.serde.serialize_tensor(values), indices=ir.serde.serialize_tensor(indices), dims=dims
        )
        return SparseTensor(own, values.numpy().reshape(-1), places)

    def placeholder(self, tensor: ir.TensorProtocol) -> bytes:
        """The raw_data that stands for a tensor of the caller's ir.Model."""
        if not isinstance(tensor, ir.ExternalTensor):
            return self._payloads.add(_checked(tensor))
        return self._payloads.add(
            self._files.payload(
                tensor.name or "",
                os.fspath(tensor.location),
                tensor.offset or 0,
                tensor.length or 0,
                raw_size(tensor.dtype, tensor.shape.numpy()),
                Path(tensor.base_dir).absolute(),
            )
        )

    def _payload(self, name: str, proto: onnx.TensorProto, dtype: ir.DataType, dims: list[int]) -> Payload:
        size = raw_size(dtype, dims)
        has_raw = proto.HasField("raw_data")
        # onnx marks the tensors of a ModelProto as external before it moves their bytes out.
        if proto.data_location == onnx.TensorProto.EXTERNAL and (self._files.has_folder or not has_raw):
            return self._files.payload_of_proto(name, proto, size)
        if has_raw:
            raw = proto.raw_data
            payload = self._payloads.get(raw) or Payload.of(raw)
        else:
            per_element = 2 if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128) else 1
            count = size if dtype.bitwidth in (2, 4) else math.prod(dims) * per_element
            _check_count(name, proto, onnx.helper.tensor_dtype_to_field(dtype), count)
            try:
                payload = Payload.of(ir.TensorProtoTensor(proto).tobytes())
            except ValueError as error:
                raise InvalidModel(f"tensor {name!r} is invalid: {root_cause(error)}") from None
        if payload.size != size:
            raise InvalidModel(
                f"tensor {name!r} has {payload.size:,} bytes, but its type and shape "
                f"({dtype.name.lower()} {dims}) need {size:,}"
            )
        return payload


def _form(name: str, data_type: int, dims: list[int]) -> tuple[ir.DataType, list[int]]:
    if data_type not in _KNOWN_TYPES:
        raise InvalidModel(f"tensor {name!r} has the unknown element type {data_type}")
    if (
        len(dims) > _HIGHEST_RANK
        or min(dims, default=0) < 0
        or math.prod(filter(None, dims)) > _MOST_ELEMENTS
    ):
        raise InvalidModel(f"tensor {name!r} has the impossible shape {dims[:_HIGHEST_RANK]}")
    return ir.DataType(data_type), dims


def _check_count(name: str, proto: onnx.TensorProto, field: str, count: int) -> None:
    for other in _TYPED_FIELDS:
        if other != field and getattr(proto, other):
            raise InvalidModel(f"tensor {name!r} has its values in {other}, but its type needs {field}")
    if (found := len(getattr(proto, field))) != count:
        raise InvalidModel(
            f"tensor {name!r} has {found:,} values, but its shape {list(proto.dims)} needs {count:,}"
        )


def _checked(tensor: ir.TensorProtocol) -> Payload:
    """A tensor in memory may be lazy, and nothing holds it to the type and shape that it declares."""
    payload = payload_of(tensor)
    if isinstance(tensor, StoredTensor):
        return payload

    def read() -> bytes:
        data = tensor.tobytes()
        if len(data) != payload.size:
            raise FuserError(
                f"the model: tensor {tensor.name!r} has {len(data):,} bytes, "
                f"but its type and shape need {payload.size:,}"
            )
        return data

    return Payload(payload.size, read)
