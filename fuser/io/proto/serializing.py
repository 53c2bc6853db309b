"""Turns an ir.Model into a ModelProto without changing it, and lets the caller place its tensors.

onnx-ir's serializer renames the tensors that it meets and copies in all their bytes. So it is handed
a view of the model, in which a stand-in takes each tensor's place. It has no sparse tensors or map types,
so those are encoded on the way in as something that it keeps, and decoded here.
"""

from collections.abc import Callable, Iterator
from typing import Any

import onnx
import onnx_ir as ir

from fuser.errors import FuserError, InvalidModel, root_cause
from fuser.io.proto.walks import Placeholders, Scope, describe, every_scope
from fuser.storage.tensors import SparseTensor

Place = Callable[[ir.TensorProtocol, onnx.TensorProto], None]
"""Gives a TensorProto that has everything else its data, or says where the data is."""

UNDECLARED = "fuser.undeclared"
"""In the `meta` of an initializer that came without value_info, and so leaves without."""
_KINDS = ir.AttributeType
_HOLDERS = (_KINDS.TENSOR, _KINDS.TENSORS, _KINDS.GRAPH, _KINDS.GRAPHS)
ENCODED_MAP = "fuser.encoded_map"
"""The domain of an opaque type whose name is a serialized map type, and a key in the model's `meta`."""
_SPARSE = (onnx.AttributeProto.SPARSE_TENSOR, onnx.AttributeProto.SPARSE_TENSORS)


def inline(tensor: ir.TensorProtocol, proto: onnx.TensorProto) -> None:
    proto.raw_data = tensor.tobytes()


def to_proto(model: ir.Model, place: Place = inline) -> onnx.ModelProto:
    views = _Views(place)
    functions = {
        key: views.scope(function, attributes=views.attributes(function))
        for key, function in model.functions.items()
    }
    try:
        proto = ir.serde.serialize_model(_View(model, graph=views.graph(model.graph), functions=functions))
    except (ir.serde.SerdeError, TypeError, ValueError) as error:
        cause: BaseException = error
        while not isinstance(cause, FuserError | InvalidModel | OSError):
            if cause.__cause__ is None:
                raise InvalidModel(f"the model cannot be serialized: {root_cause(error)}") from error
            cause = cause.__cause__
        raise cause from None
    if views.sparse:
        decode_sparse(proto, views.sparse)
    decode_maps(proto, model)
    return proto


class _View:
    """An object with some of its attributes replaced."""

    def __init__(self, subject: Any, **replaced: Any) -> None:
        self.__dict__.update(replaced, _subject=subject)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._subject, name)


class _ScopeView(_View):
    def __iter__(self) -> Iterator[Any]:
        return map(self.view_node, self._subject)

    def __len__(self) -> int:
        return len(self._subject)


class _Views:
    def __init__(self, place: Place) -> None:
        self._place = place
        self.sparse: Placeholders[SparseTensor] = Placeholders()

    def scope(self, scope: ir.Graph | ir.Function, **replaced: Any) -> Any:
        return _ScopeView(scope, view_node=self._node, **replaced)

    def graph(self, graph: ir.Graph) -> Any:
        return self.scope(graph, initializers=_Initializers(graph.initializers, view=self._initializer))

    def attributes(self, owner: ir.Node | ir.Function) -> dict[str, Any]:
        return {name: self._attribute(attr) for name, attr in owner.attributes.items()}

    def _node(self, node: ir.Node) -> Any:
        if any(attr.type in _HOLDERS for attr in node.attributes.values()):
            return _View(node, attributes=self.attributes(node))
        return node

    def _attribute(self, attr: ir.Attr) -> Any:
        if attr.is_ref() or attr.type not in _HOLDERS or attr.value is None:
            return attr
        view: Callable[[Any], Any] = (
            self.graph if attr.type in (_KINDS.GRAPH, _KINDS.GRAPHS) else self._tensor
        )
        several = attr.type in (_KINDS.TENSORS, _KINDS.GRAPHS)
        return _View(attr, value=[view(item) for item in attr.value] if several else view(attr.value))

    def _initializer(self, value: ir.Value) -> Any:
        if value.const_value is None:
            raise InvalidModel(f"initializer {value.name!r} has no data")
        hidden = {"type": None, "shape": None} if value.meta.get(UNDECLARED) else {}
        return _View(value, const_value=self._tensor(value.const_value), **hidden)

    def _tensor(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        proto = onnx.TensorProto(
            name=tensor.name or None,
            doc_string=tensor.doc_string or None,
            data_type=int(tensor.dtype),
            dims=tensor.shape.numpy(),
        )
        if isinstance(tensor, SparseTensor):
            proto.raw_data = self.sparse.add(tensor)
        elif tensor.dtype == ir.DataType.STRING:
            texts = tensor.string_data() if isinstance(tensor, ir.StringTensor) else tensor.numpy().flat
            proto.string_data.extend(text.encode() if isinstance(text, str) else text for text in texts)
        else:
            self._place(tensor, proto)
        # Set on the wrapper alone: onnx-ir would write what the proto holds a second time.
        stand_in = ir.TensorProtoTensor(proto)
        stand_in.metadata_props.update(tensor.metadata_props)
        return stand_in


class _Initializers(_View):
    """Makes each stand-in when it is asked for, so that only one at a time holds a copy of its bytes."""

    def values(self) -> Iterator[Any]:
        return map(self.view, self._subject.values())

    def __contains__(self, name: str) -> bool:
        return name in self._subject

    def __len__(self) -> int:
        return len(self._subject)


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
