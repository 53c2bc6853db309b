"""A loaded model, and where it came from."""

from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir

from fuser.io.proto.serializing import to_proto
from fuser.io.read import origins
from fuser.storage.disk import DiskFile
from fuser.storage.faults import blaming
from matchers.shapes.inference import forget_types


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
            origins.remember(proto, file)
            return proto
        result = ir.serde.deserialize_model(proto)
        for graph in (result.graph, *(function.graph for function in result.functions.values())):
            ir.external_data.set_base_dir(graph, file.path.parent)
        return result
