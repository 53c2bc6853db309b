"""A model file altered for one measurement. Its external data stays where it is and is never copied."""

import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from fuser.formats import DOMAIN, INT8_LEVEL
from fuser.run.verify.probes import Probes
from fuser.run.verify.tolerances import is_product
from fuser.run.verify.unspecified import filling

RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)


class Variant:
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

    def nudge(self, dtypes: Mapping[str, int], share: float, draw: int) -> None:
        """Move each entry of the named products by up to this share of itself, as other rounding would."""

        def nudging(node: onnx.NodeProto) -> list[onnx.NodeProto]:
            # An If may give its output the name that a product in its branch has.
            if not (is_product(node.op_type) and (name := node.output[0]) in dtypes):
                return []
            node.output[0] = f"{name}.fuser.0"
            return _nudging(name, dtypes[name], share, draw)

        self._follow(nudging)

    def fill_unspecified(self, dtypes: Mapping[str, int], filler: float) -> None:
        """Put this number wherever an operator may give any. `dtypes` are those of its outputs, by name."""
        self._follow(lambda node: filling(node, dtypes, filler))

    def probe(self, probes: Probes) -> None:
        probes.add_to(self._model.graph)

    def _follow(self, more: Callable[[onnx.NodeProto], list[onnx.NodeProto]]) -> None:
        """Put after each node those that `more` gives for it."""
        for graph in list(_graphs(self._model.graph)):
            for index in reversed(range(len(graph.node))):
                for node in reversed(more(graph.node[index])):
                    graph.node.insert(index + 1, node)

    def _nodes(self) -> Iterator[onnx.NodeProto]:
        return (node for graph in _graphs(self._model.graph) for node in graph.node)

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


def _nudging(name: str, dtype: int, share: float, draw: int) -> list[onnx.NodeProto]:
    """x + x * share * sin(rate * x), in which the sine stands in for a random number."""
    own, wide, rate, step, angle, noise, size, change, moved = (f"{name}.fuser.{n}" for n in range(9))
    return [
        helper.make_node("Cast", [own], [wide], to=TensorProto.FLOAT),
        *(
            helper.make_node(
                "Constant", [], [output], value=helper.make_tensor("", TensorProto.FLOAT, [], [x])
            )
            for output, x in ((rate, 1e5 * (1 + draw)), (step, share))
        ),
        helper.make_node("Mul", [wide, rate], [angle]),
        helper.make_node("Sin", [angle], [noise]),
        helper.make_node("Mul", [wide, step], [size]),
        helper.make_node("Mul", [size, noise], [change]),
        helper.make_node("Add", [wide, change], [moved]),
        helper.make_node("Cast", [moved], [name], to=dtype),
    ]
