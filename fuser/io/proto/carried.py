"""Carries over what onnx-ir has no place for: sparse tensors and map types.

Each is disguised as something that onnx-ir keeps, and restored on the way out.
"""

from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir

from fuser.io.proto.walks import Scope, Tickets, describe, every_scope
from fuser.storage.faults import InvalidModel
from fuser.storage.tensors import SparseTensor

DISGUISED = "fuser.disguised"
"""The domain of an opaque type whose name is a serialized map type, and a key in the model's `meta`."""
_SPARSE = (onnx.AttributeProto.SPARSE_TENSOR, onnx.AttributeProto.SPARSE_TENSORS)


def disguise_sparse(scope: Scope, stub: Callable[[str, onnx.SparseTensorProto], onnx.TensorProto]) -> None:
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


def restore_sparse(model: onnx.ModelProto, tickets: Tickets[SparseTensor]) -> None:
    for scope in every_scope(model):
        if isinstance(scope, onnx.GraphProto):
            for index, stub in reversed(list(enumerate(scope.initializer))):
                if (tensor := tickets.redeem(stub.raw_data)) is not None:
                    scope.sparse_initializer.insert(0, tensor.proto)
                    scope.sparse_initializer[0].values.name = stub.name
                    del scope.initializer[index]
        for node in scope.node:
            for attr in node.attribute:
                if (tensor := tickets.redeem(attr.t.raw_data)) is not None:
                    attr.sparse_tensor.CopyFrom(tensor.proto)
                    attr.name, attr.type = "sparse_value", onnx.AttributeProto.SPARSE_TENSOR
                    attr.ClearField("t")


def disguise_maps(scope: Scope) -> bool:
    """Returns whether there were any."""
    maps = [kind for kind in _innermost_types(scope) if kind.HasField("map_type")]
    for kind in maps:
        kind.opaque_type.name = kind.map_type.SerializeToString().hex()
        kind.opaque_type.domain = DISGUISED
    return bool(maps)


def restore_maps(proto: onnx.ModelProto, model: ir.Model) -> None:
    if not model.meta.get(DISGUISED):
        return
    for scope in every_scope(proto):
        for kind in _innermost_types(scope):
            if kind.opaque_type.domain == DISGUISED:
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
