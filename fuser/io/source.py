"""A loaded model, and where it came from."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from fuser.errors import blaming
from fuser.io.proto.serializing import to_proto
from fuser.io.proto.walks import every_scope, named_tensors
from fuser.storage.tensors import DiskFile, FileVersion
from matchers.shapes.inference import forget_types

_HANDED_OUT: dict[int, tuple[bytes, FileVersion]] = {}
"""The file of each ModelProto that `as_given` gave with external data, for as long as that file stands.

A ModelProto takes no attribute and no weak reference, and a path in its metadata would be saved and published
with it. So it is known again by its address and its digest.
"""


@dataclass(frozen=True)
class Source:
    model: ir.Model
    """Private, checked and sorted. Its tensors read from the input whenever they are asked."""
    path: Path | None = None
    notes: tuple[str, ...] = ()
    real_path: Path | None = None
    data_files: frozenset[Path] = frozenset()
    """The real paths of the input's external data."""
    given_as_ir: bool = False
    saved: dict[Path, DiskFile] = field(default_factory=dict, repr=False)
    """Filled by `save`, so that `as_given` reads what was written, from any working directory."""

    @property
    def external(self) -> bool:
        return bool(self.data_files)

    def as_given(self, model: ir.Model, saved_to: Path | None = None) -> onnx.ModelProto | ir.Model:
        """`model` as the kind that was passed in. It refers to external data where the saved file does."""
        with blaming(saved_to or self.path or "the model", "read it"):
            if saved_to is None:
                forget_types(model)
                return model if self.given_as_ir else to_proto(model)
            # The input may be gone by now, replaced by this very file.
            file = self.saved.get(saved_to) or DiskFile(saved_to)
            proto: onnx.ModelProto = onnx.ModelProto.FromString(file.read(0, file.size))
        if not self.given_as_ir:
            _remember(proto, file)
            return proto
        result = ir.serde.deserialize_model(proto)
        for graph in (result.graph, *(function.graph for function in result.functions.values())):
            ir.external_data.set_base_dir(graph, file.path.parent)
        return result


def file_of(model: object) -> Path | None:
    """Only while both are unchanged: a later run may give the data file's name to other weights."""
    if not isinstance(model, onnx.ModelProto) or (known := _HANDED_OUT.get(id(model))) is None:
        return None
    digest, version = known
    try:
        return version.path if version.is_current() and digest == _digest(model) else None
    except (ValueError, EncodeError):  # its data has been loaded into it, and is over 2 GB
        return None


def _remember(model: onnx.ModelProto, file: DiskFile) -> None:
    for key, (_, version) in list(_HANDED_OUT.items()):
        if key == id(model) or not version.is_current():
            _HANDED_OUT.pop(key, None)
    if any(tensor.external_data for scope in every_scope(model) for _, tensor in named_tensors(scope)):
        _HANDED_OUT[id(model)] = _digest(model), file.version


def _digest(model: onnx.ModelProto) -> bytes:
    return hashlib.sha256(model.SerializeToString(deterministic=True)).digest()
