"""Writes a small model from nothing, node by node. The tests and the benchmarks write theirs with it too."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper, numpy_helper

Infos = Sequence[onnx.ValueInfoProto]
Shape = Sequence[int | str] | None
"""None leaves the rank unknown."""


class ModelBuilder:
    """Values go by their names. Nothing is checked, so it writes invalid models too."""

    def __init__(self, opset: int = 21) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self.constants: dict[str, NDArray[Any]] = {}
        self.functions: list[onnx.FunctionProto] = []
        self.numbers = itertools.count()

    def new_name(self, stem: str) -> str:
        return f"{stem}_{next(self.numbers)}"

    def node(
        self,
        op: str,
        *inputs: ArrayLike | None,
        outputs: int | Sequence[str] = 1,
        name: str | None = None,
        **attributes: Any,
    ) -> Any:
        """Gives the name of its output, or a list of several. By default the node is named after the first.

        An input is a value's name, an array to store, or None for one that is left out.
        """
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        read = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in inputs]
        made = [self.new_name(op.lower()) for _ in range(outputs)] if isinstance(outputs, int) else [*outputs]
        self.nodes.append(helper.make_node(op, read, made, name or made[0], **attributes))
        return made[0] if len(made) == 1 else made

    def constant(self, array: ArrayLike, name: str | None = None) -> str:
        name = name or self.new_name("constant")
        self.constants[name] = np.array(array)
        return name

    def declare(self, dtype: DTypeLike, shape: Shape, name: str | None = None) -> str:
        """An input of the graph."""
        self.inputs.append(value_info(name or self.new_name("input"), dtype, shape))
        return self.inputs[-1].name

    def output(self, name: str, dtype: DTypeLike, shape: Shape = None) -> None:
        self.outputs.append(value_info(name, dtype, shape))

    def graph(self, *untyped: str) -> onnx.GraphProto:
        """As the body of a branch or a loop. `untyped` are further outputs."""
        return helper.make_graph(self.nodes, self.new_name("graph"), *self._ends(untyped))

    def model(self, *untyped: str, opset: int | None = None, **fields: Any) -> onnx.ModelProto:
        ends = self._ends(untyped)
        return model_of(self.nodes, *ends, opset=opset or self.opset, functions=self.functions, **fields)

    def initializers(self) -> list[onnx.TensorProto]:
        return [numpy_helper.from_array(array, name) for name, array in self.constants.items()]

    def _ends(self, untyped: Iterable[str]) -> tuple[Infos, Infos, list[onnx.TensorProto]]:
        outputs = [*self.outputs, *map(helper.make_empty_tensor_value_info, untyped)]
        return self.inputs, outputs, self.initializers()


def model_of(
    nodes: Sequence[onnx.NodeProto],
    inputs: Infos,
    outputs: Infos,
    initializers: Sequence[onnx.TensorProto] = (),
    opset: int = 21,
    name: str = "main",
    **fields: Any,
) -> onnx.ModelProto:
    """It imports version 1 of every other domain that its nodes have."""
    others = sorted(set(_domains(nodes)) - {""})
    imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in others)]
    graph = helper.make_graph(nodes, name, inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=imports, **{"ir_version": 10} | fields)


def _domains(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield node.domain
        for attribute in node.attribute:
            yield from _domains(attribute.g.node)


def onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def value_info(name: str, dtype: DTypeLike, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx_type(dtype), shape)
