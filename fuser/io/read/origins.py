"""The folder of each ModelProto that we hand out with external data, as a ModelProto cannot name one."""

import hashlib
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

# A ModelProto takes no weak reference, so it is known again by its address and its content.
_FOLDERS: dict[int, tuple[bytes, Path]] = {}


def remember(model: onnx.ModelProto, folder: Path) -> None:
    _FOLDERS[id(model)] = _digest(model), folder


def with_its_folder(model: Any) -> Any:
    """As a model that finds its external data, if it is one of those."""
    digest, folder = _FOLDERS.get(id(model), (b"", None))
    if folder is None or not isinstance(model, onnx.ModelProto) or digest != _digest(model):
        return model
    found = ir.serde.deserialize_model(model)
    for graph in (found.graph, *(function.graph for function in found.functions.values())):
        ir.external_data.set_base_dir(graph, folder)
    return found


def _digest(model: onnx.ModelProto) -> bytes:
    return hashlib.sha256(model.SerializeToString(deterministic=True)).digest()
