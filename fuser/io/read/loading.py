"""The one way in: a path, ModelProto or ir.Model becomes a skeleton, is checked, and gets its tensors."""

import os
from pathlib import Path
from typing import Protocol

import onnx
import onnx_ir as ir

from fuser.errors import FuserError
from fuser.io.proto import carried
from fuser.io.proto.serializing import UNDECLARED, to_proto
from fuser.io.proto.walks import Tickets, every_scope, named_tensors
from fuser.io.read import origins, repairs, skeletons, validation
from fuser.io.read.adopting import Adopter
from fuser.io.read.annotations import drop_wrong_annotations
from fuser.io.read.external import DataFiles
from fuser.io.read.wiring import sort_nodes
from fuser.io.source import Source
from fuser.storage.faults import InvalidModel, blaming, root_cause
from fuser.storage.tensors import Payload, attribute_tensors, every_graph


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
        payloads: Tickets[Payload] = Tickets()
        files = DataFiles(path or origins.file_of(given))
        adopter = Adopter(payloads, files)
        if isinstance(given, Path):
            skeleton = skeletons.skeleton_of_file(given, payloads)
        elif isinstance(given, onnx.ModelProto):
            skeleton = skeletons.skeleton_of_proto(given, payloads)
        else:
            skeleton = to_proto(given, lambda tensor, stub: setattr(stub, "raw_data", adopter.ticket(tensor)))
        validation.check_fields(skeleton)
        notes = repairs.mend_opsets(skeleton)
        validation.check_nodes(skeleton)
        scopes = every_scope(skeleton)
        notes += repairs.mend_node_names(scopes) + repairs.mend_passed_through(scopes)
        model = _build(skeleton, adopter)
        notes += drop_wrong_annotations(model)
        notes += repairs.note_if_too_new(skeleton)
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


def _build(skeleton: onnx.ModelProto, adopter: Adopter) -> ir.Model:
    """onnx-ir builds the graph around stubs, and then each stub is exchanged for its tensor."""
    tensors: Tickets[ir.TensorProtocol] = Tickets()

    def stub(tensor: ir.TensorProtocol) -> onnx.TensorProto:
        return onnx.TensorProto(
            name=tensor.name, data_type=onnx.TensorProto.FLOAT, raw_data=tensors.issue(tensor)
        )

    def redeem(stand_in: ir.TensorProtocol) -> ir.TensorProtocol:
        tensor = tensors.redeem(stand_in.tobytes())
        assert tensor is not None
        return tensor

    has_maps = False
    declared: set[str] = set()
    for scope in every_scope(skeleton):
        declared.update(info.name for info in scope.value_info)
        for name, proto in named_tensors(scope):
            proto.CopyFrom(stub(adopter.dense(name, proto)))
        carried.disguise_sparse(scope, lambda name, sparse: stub(adopter.sparse(name, sparse)))
        has_maps |= carried.disguise_maps(scope)
    sort_nodes(skeleton)
    try:
        model = ir.serde.deserialize_model(skeleton)
    except (ir.serde.SerdeError, ValueError) as error:
        raise InvalidModel(f"the model cannot be read: {root_cause(error)}") from None
    model.meta[carried.DISGUISED] = has_maps

    graphs = every_graph(model)
    for value in (value for graph in graphs for value in graph.initializers.values()):
        assert value.const_value is not None
        value.const_value = tensor = redeem(value.const_value)
        if value.name not in declared and not (value.is_graph_input() or value.is_graph_output()):
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            value.meta[UNDECLARED] = True
    owners: list[ir.Node | ir.Function] = [*model.functions.values(), *(n for graph in graphs for n in graph)]
    for owner in owners:
        for attr in list(owner.attributes.values()):
            if found := [redeem(stand_in) for stand_in in attribute_tensors(attr)]:
                content = found[0] if attr.type == ir.AttributeType.TENSOR else found
                owner.attributes[attr.name] = ir.Attr(
                    attr.name, attr.type, content, doc_string=attr.doc_string
                )
    return model
