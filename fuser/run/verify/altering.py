"""A model file altered for one measurement. Its external data stays where it is and is never copied."""

import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from fuser.formats import DOMAIN, INT8_LEVEL
from fuser.io.proto.walks import named_tensors, scopes_within
from matchers.graph.ops import RANDOM

# Where a graph lies: the first output and the branch of each If around it. Fusing changes neither.
BranchPath = tuple[tuple[str, str], ...]
Place = tuple[BranchPath, str]

BRANCHES = ("then_branch", "else_branch")


@dataclass(frozen=True)
class Taps:
    """Values from its inside that a graph is made to return, and to take others in place of."""

    places: Mapping[str, Place]
    """Each becomes a float32 output of that name. One from a branch that is not taken is empty."""
    replaced: Mapping[str, int] = field(default_factory=dict)
    """Some of those, with their types. Their readers get the new input `replacement(name)` instead."""

    def add_to(self, graph: onnx.GraphProto) -> None:
        places = dict(self.places)
        for name, dtype in self.replaced.items():
            scope, value = places[name]
            inner, own = _graph_at(graph, scope), f"{name}.own"
            index = next(index for index, node in enumerate(inner.node) if value in node.output)
            outputs = inner.node[index].output
            outputs[list(outputs).index(value)] = own
            inner.node.insert(index + 1, helper.make_node("Cast", [replacement(name)], [value], to=dtype))
            graph.input.append(helper.make_tensor_value_info(replacement(name), TensorProto.FLOAT, None))
            places[name] = scope, own
        _expose(graph, places)


@dataclass(frozen=True)
class Appendix:
    """Nodes that change one output of a node, before anything reads it."""

    output: int
    text: str
    """In ONNX's syntax. It makes `changed` of `own`, both in float32, and may read `source`."""
    source: str = ""

    def nodes(self, node: onnx.NodeProto, dtype: int) -> list[onnx.NodeProto]:
        """Renames that output of `node`, and takes over its name."""
        name = node.output[self.output]
        node.output[self.output], outside = f"{name}.fuser.given", {"source": self.source, "result": name}
        text = f"g () => () {{ own = Cast<to=1>(given) {self.text} result = Cast<to={int(dtype)}>(changed) }}"
        nodes = list(onnx.parser.parse_graph(text).node)
        for names in (side for each in nodes for side in (each.input, each.output)):
            names[:] = [outside.get(value, f"{name}.fuser.{value}") for value in names]
        return nodes


class AlteredModel:
    def __init__(self, path: Path) -> None:
        self._model = onnx.load(path, format="protobuf", load_external_data=False)
        self.data_folder = self._locate_data(path.parent)

    def serialized(self) -> bytes:
        return bytes(self._model.SerializeToString())

    def make_exact(self) -> None:
        """Keep the activations of every fused node in float."""
        for node in self._nodes():
            for attribute in node.attribute:
                if (attribute.name, attribute.i) == ("accuracy_level", INT8_LEVEL):
                    attribute.i = 0
                elif (node.domain, attribute.name) == (DOMAIN, "accuracy"):
                    attribute.s = b"exact"

    def seed(self) -> None:
        """Make each random operator draw the same numbers in every model that has it."""
        for node in self._nodes():
            if node.op_type in RANDOM and all(attribute.name != "seed" for attribute in node.attribute):
                number = float(zlib.crc32(node.output[0].encode()) % 65536)
                node.attribute.append(helper.make_attribute("seed", number))

    def append(
        self, appendices: Callable[[onnx.NodeProto], list[Appendix]], dtypes: Mapping[str, int]
    ) -> None:
        """Put after each node its appendices, for those of its outputs whose types `dtypes` gives by name."""
        for graph in scopes_within(self._model.graph):
            for index, node in reversed(list(enumerate(graph.node))):
                for each in appendices(node):
                    if each.output < len(node.output) and node.output[each.output] in dtypes:
                        for new in reversed(each.nodes(node, dtypes[node.output[each.output]])):
                            graph.node.insert(index + 1, new)

    def tap(self, taps: Taps) -> None:
        taps.add_to(self._model.graph)

    def _nodes(self) -> Iterator[onnx.NodeProto]:
        return (node for graph in scopes_within(self._model.graph) for node in graph.node)

    def _locate_data(self, folder: Path) -> Path | None:
        """Follow links, as in the Hugging Face cache: for a model in memory onnxruntime refuses them."""
        tensors = (each for graph in scopes_within(self._model.graph) for _, each in named_tensors(graph))
        entries = [entry for tensor in tensors for entry in tensor.external_data if entry.key == "location"]
        real = {location: (folder / location).resolve() for location in {entry.value for entry in entries}}
        if not real:
            return None
        base = Path(os.path.commonpath([path.parent for path in real.values()]))
        for entry in entries:
            entry.value = real[entry.value].relative_to(base).as_posix()
        return base


def replacement(name: str) -> str:
    return f"{name}.given"


def _graph_at(graph: onnx.GraphProto, scope: BranchPath) -> onnx.GraphProto:
    for output, branch in scope:
        node = next(node for node in graph.node if node.op_type == "If" and node.output[0] == output)
        graph = next(attribute.g for attribute in node.attribute if attribute.name == branch)
    return graph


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
