"""What onnx-ir does not support: sparse tensors and map types.

Each is encoded as something that onnx-ir keeps, and decoded on the way out.
"""

from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir

from fuser.errors import InvalidModel
from fuser.io.proto.walks import Placeholders, Scope, describe, every_scope
from fuser.storage.tensors import SparseTensor

ENCODED_MAP = "fuser.encoded_map"
"""The domain of an opaque type whose name is a serialized map type, and a key in the model's `meta`."""
_SPARSE = (onnx.AttributeProto.SPARSE_TENSOR, onnx.AttributeProto.SPARSE_TENSORS)


def encode_sparse(scope: Scope, stub: Callable[[str, onnx.SparseTensorProto], onnx.TensorProto]) -> None:
    if isinstance(scope, onnx.GraphProto):
        scope.initializer.extend(stub(sparse.values.name, sparse) for sparse in scope.sparse_initializer)
        del scope.sparse_initializer[:]
    for node in scope.node:
        for attr in node.attribute:
            if attr.type not in _SPARSE or attr.ref_attr_name:
                continue
            if (node.domain, node.op_type, attr.name) != ("", "Constant", "sparse_value"):
                raise InvalidModel(
                    f"the sparse attribute {attr.name!r} of {describe(node)} cannot be carried over"
                )
            attr.t.CopyFrom(stub(node.output[0], attr.sparse_tensor))
            attr.name, attr.type = "value", onnx.AttributeProto.TENSOR
            attr.ClearField("sparse_tensor")


def decode_sparse(model: onnx.ModelProto, placeholders: Placeholders[SparseTensor]) -> None:
    for scope in every_scope(model):
        if isinstance(scope, onnx.GraphProto):
            for index, stub in reversed(list(enumerate(scope.initializer))):
                if (tensor := placeholders.get(stub.raw_data)) is not None:
                    scope.sparse_initializer.insert(0, tensor.proto)
                    scope.sparse_initializer[0].values.name = stub.name
                    del scope.initializer[index]
        for node in scope.node:
            for attr in node.attribute:
                if (tensor := placeholders.get(attr.t.raw_data)) is not None:
                    attr.sparse_tensor.CopyFrom(tensor.proto)
                    attr.name, attr.type = "sparse_value", onnx.AttributeProto.SPARSE_TENSOR
                    attr.ClearField("t")


def encode_maps(scope: Scope) -> bool:
    """Returns whether there were any."""
    maps = [kind for kind in _innermost_types(scope) if kind.HasField("map_type")]
    for kind in maps:
        kind.opaque_type.name = kind.map_type.SerializeToString().hex()
        kind.opaque_type.domain = ENCODED_MAP
    return bool(maps)


def decode_maps(proto: onnx.ModelProto, model: ir.Model) -> None:
    if not model.meta.get(ENCODED_MAP):
        return
    for scope in every_scope(proto):
        for kind in _innermost_types(scope):
            if kind.opaque_type.domain == ENCODED_MAP:
                kind.map_type.ParseFromString(bytes.fromhex(kind.opaque_type.name))


def _innermost_types(scope: Scope) -> Iterator[onnx.TypeProto]:
    infos = list(scope.value_info)
    if isinstance(scope, onnx.GraphProto):
        infos += [*scope.input, *scope.output]
    for info in infos:
        kind = info.type
        while (wrapper := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
            kind = getattr(kind, wrapper).elem_type
        yield kind
