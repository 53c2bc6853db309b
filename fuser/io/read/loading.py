"""The one way in: a path, ModelProto or ir.Model is parsed without its weights, checked and built."""

import os
from pathlib import Path
from typing import Protocol

import onnx
import onnx_ir as ir

from fuser.errors import FuserError, InvalidModel, blaming, root_cause
from fuser.io.proto.serializing import ENCODED_MAP, UNDECLARED, encode_maps, encode_sparse, to_proto
from fuser.io.proto.walks import Placeholders, every_scope, named_tensors
from fuser.io.read import parsing, repairs, validation
from fuser.io.read.external import DataFiles
from fuser.io.read.tensors import TensorReader
from fuser.io.source import Source, file_of
from fuser.storage.tensors import Payload, attribute_tensors
from matchers.graph.scopes import all_graphs


class HasModel(Protocol):
    """Such as the ONNXProgram that torch.onnx.export returns."""

    @property
    def model(self) -> ir.Model: ...


Loadable = str | os.PathLike[str] | onnx.ModelProto | ir.Model | HasModel


def load(model_or_path: Loadable) -> Source:
    """Read a model without reading its weights. What was passed in is never changed."""
    given = _unwrap(model_or_path)
    path = given if isinstance(given, Path) else None
    with blaming(path or "the model", "read it"):
        payloads: Placeholders[Payload] = Placeholders()
        files = DataFiles(path or file_of(given))
        reader = TensorReader(payloads, files)
        if isinstance(given, Path):
            proto = parsing.parse_file(given, payloads)
        elif isinstance(given, onnx.ModelProto):
            proto = parsing.copy_proto(given, payloads)
        else:
            proto = to_proto(
                given, lambda tensor, stub: setattr(stub, "raw_data", reader.placeholder(tensor))
            )
        validation.check_fields(proto)
        notes = repairs.mend_opsets(proto)
        validation.check_nodes(proto)
        scopes = every_scope(proto)
        notes += repairs.mend_node_names(scopes) + repairs.mend_passed_through(scopes)
        model = _build(proto, reader)
        notes += repairs.drop_wrong_annotations(model)
        notes += repairs.note_if_too_new(proto)
    return Source(
        model,
        path,
        tuple(notes),
        real_path=path.resolve() if path else None,
        data_files=files.paths,
        given_as_ir=isinstance(given, ir.Model),
    )


def _unwrap(given: object) -> Path | onnx.ModelProto | ir.Model:
    if isinstance(given, str | os.PathLike):
        return Path(os.fsdecode(given))
    for candidate in (given, getattr(given, "model", None)):
        if isinstance(candidate, onnx.ModelProto | ir.Model):
            return candidate
    raise FuserError(f"expected a path, an onnx.ModelProto or an onnx_ir.Model, not {type(given).__name__}")


def _build(proto: onnx.ModelProto, reader: TensorReader) -> ir.Model:
    """onnx-ir builds the graph around stubs, and then each stub is exchanged for its tensor."""
    tensors: Placeholders[ir.TensorProtocol] = Placeholders()

    def stub(tensor: ir.TensorProtocol) -> onnx.TensorProto:
        return onnx.TensorProto(
            name=tensor.name, data_type=onnx.TensorProto.FLOAT, raw_data=tensors.add(tensor)
        )

    def real(stand_in: ir.TensorProtocol) -> ir.TensorProtocol:
        tensor = tensors.get(stand_in.tobytes())
        assert tensor is not None
        return tensor

    has_maps = False
    declared: set[str] = set()
    for scope in every_scope(proto):
        declared.update(info.name for info in scope.value_info)
        for name, given in named_tensors(scope):
            given.CopyFrom(stub(reader.dense(name, given)))
        encode_sparse(scope, lambda name, sparse: stub(reader.sparse(name, sparse)))
        has_maps |= encode_maps(scope)
    validation.sort_nodes(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        raise InvalidModel(f"the model cannot be read: {root_cause(error)}") from None
    model.meta[ENCODED_MAP] = has_maps

    graphs = all_graphs(model, functions=True)
    for value in (value for graph in graphs for value in graph.initializers.values()):
        assert value.const_value is not None
        value.const_value = tensor = real(value.const_value)
        if value.name not in declared and not (value.is_graph_input() or value.is_graph_output()):
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            value.meta[UNDECLARED] = True
    owners: list[ir.Node | ir.Function] = [*model.functions.values(), *(n for graph in graphs for n in graph)]
    for owner in owners:
        for attr in list(owner.attributes.values()):
            if found := [real(stand_in) for stand_in in attribute_tensors(attr)]:
                content = found[0] if attr.type == ir.AttributeType.TENSOR else found
                owner.attributes[attr.name] = ir.Attr(
                    attr.name, attr.type, content, doc_string=attr.doc_string
                )
    return model
