"""A model file altered for one measurement. Its external data stays where it is and is never copied."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from fuser.formats import INT8_LEVEL

# Where a graph lies: the first output and the branch of each If around it. Fusing changes neither.
Scope = tuple[tuple[str, str], ...]
Place = tuple[Scope, str]

BRANCHES = ("then_branch", "else_branch")


class Variant:
    def __init__(self, path: Path) -> None:
        self._model = onnx.load(path, format="protobuf", load_external_data=False)
        self.data_folder = self._locate_data(path.parent)

    def serialized(self) -> bytes:
        return bytes(self._model.SerializeToString())

    def drop_value_info(self) -> None:
        for graph in _graphs(self._model.graph):
            del graph.value_info[:]

    def make_exact(self) -> None:
        """Keep the activations of every fused node in float."""
        for node in (node for graph in _graphs(self._model.graph) for node in graph.node):
            for attribute in node.attribute:
                if (node.op_type, attribute.name, attribute.i) == (
                    "MatMulNBits",
                    "accuracy_level",
                    INT8_LEVEL,
                ):
                    attribute.i = 0
                elif (node.op_type, attribute.name) == ("TiledMatMulNBits", "accuracy"):
                    attribute.s = b"exact"

    def expose(self, places: Mapping[str, Place]) -> None:
        """Add float32 outputs of these names. One from a branch that is not taken is empty."""
        _expose(self._model.graph, places)

    def _locate_data(self, folder: Path) -> Path | None:
        """Follow links, as in the Hugging Face cache: for a model in memory onnxruntime refuses them."""
        entries = [
            entry
            for graph in _graphs(self._model.graph)
            for tensor in (*graph.initializer, *(item.t for node in graph.node for item in node.attribute))
            for entry in tensor.external_data
            if entry.key == "location"
        ]
        real = {location: (folder / location).resolve() for location in {entry.value for entry in entries}}
        if not real:
            return None
        base = Path(os.path.commonpath([path.parent for path in real.values()]))
        for entry in entries:
            entry.value = real[entry.value].relative_to(base).as_posix()
        return base


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _expose(graph: onnx.GraphProto, places: Mapping[str, Place], depth: int = 0) -> None:
    """Append one output per place, in order. Names carry the depth: a branch may not shadow its parent."""
    found: set[str] = set()
    for node in (node for node in graph.node if node.op_type == "If"):
        inside = {name: at for name, at in places.items() if at[0] and at[0][0][0] == node.output[0]}
        for branch in (attribute for attribute in node.attribute if attribute.name in BRANCHES):
            here = {
                name: (scope[1:], value) if scope[0][1] == branch.name else ((), "")
                for name, (scope, value) in inside.items()
            }
            _expose(branch.g, here, depth + 1)
        node.output.extend(name + "'" * depth for name in inside)
        found.update(inside)
    for name, (_, value) in places.items():
        output = name + "'" * depth
        if name not in found:
            empty = helper.make_tensor("", TensorProto.FLOAT, [0], [])
            graph.node.append(
                helper.make_node("Cast", [value], [output], to=TensorProto.FLOAT)
                if value
                else helper.make_node("Constant", [], [output], value=empty)
            )
        graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, None))
