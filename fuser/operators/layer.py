"""One fused node that is about to be written in other operators."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from fuser.graph.editing import Editor, Patch, remove_dead
from matchers.graph.constants import constant_tensor
from matchers.graph.ops import operand
from matchers.graph.refusals import Code, Refusal
from matchers.shapes.facts import Dims, Fact
from matchers.shapes.inference import Shapes

FLOAT = ir.DataType.FLOAT
Results = Sequence[ir.Value | None]
"""What takes the place of each output of a node. None for one that nothing reads."""


class Unreadable(Refusal):
    """The node uses something that is not covered. The message is the end of a sentence."""

    def __init__(self, message: str, code: Code = "other-operator") -> None:
        super().__init__(code, None, message)


def setting(node: ir.Node, name: str, default: Any = None) -> Any:
    attr = node.attributes.get(name)
    if attr is None and default is None:
        raise Unreadable(f"it lacks its attribute {name}")
    value = default if attr is None else attr.value
    if default is not None and not isinstance(value, type(default)):
        raise Unreadable(f"its attribute {name} is of the wrong type")
    return value


def without_defaults(defaults: dict[str, Any], **attrs: Any) -> dict[str, Any]:
    return {name: value for name, value in attrs.items() if defaults.get(name) != value}


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    patch: Patch
    shapes: Shapes

    def setting(self, name: str, default: Any = None) -> Any:
        return setting(self.node, name, default)

    def only(self, *, inputs: int, outputs: int, attributes: str, **defaults: Any) -> None:
        """Whatever a later release adds to an operator may change its meaning.

        `attributes` may have any value. The others are covered only at their `defaults`.
        """
        for value in filter(None, self.node.inputs[inputs:]):
            raise Unreadable(f"its optional input '{value.name}' is not covered")
        for index in filter(self.is_read, range(outputs, len(self.node.outputs))):
            raise Unreadable(f"its optional output '{self.node.outputs[index].name}' is read")
        for name in sorted(self.node.attributes.keys() - attributes.split()):
            if (value := self.node.attributes[name].value) != defaults.get(name):
                raise Unreadable(f"its attribute {name}={value} is not covered")

    def optional(self, index: int) -> ir.Value | None:
        return operand(self.node, index)

    def input(self, index: int) -> ir.Value:
        if (value := self.optional(index)) is None:
            raise Unreadable(f"it lacks its input {index}")
        return value

    def is_read(self, index: int) -> bool:
        return any(value.uses() or value.is_graph_output() for value in self.node.outputs[index : index + 1])

    def fact(self, index: int) -> Fact:
        return self.shapes.fact(self.optional(index))

    @property
    def dtype(self) -> ir.DataType:
        """That of its first input, past any that hold indices."""
        types = (self.shapes.fact(value).dtype for value in filter(None, self.node.inputs))
        if (dtype := next((x for x in types if x is None or not x.is_integer()), None)) is None:
            raise Unreadable("the type of its input cannot be inferred", "unknown-shape")
        if dtype not in (FLOAT, ir.DataType.FLOAT16):
            raise Unreadable(f"it computes in {dtype.name.lower()}", "unsupported-type")
        return dtype

    def dims(self, index: int) -> Dims:
        if not (dims := self.fact(index).dims):
            raise Unreadable(f"the shape of its input {index} cannot be inferred", "unknown-shape")
        return dims

    def size(self, index: int, axis: int = -1) -> int:
        if not isinstance(size := self.dims(index)[axis], int):
            raise Unreadable(f"a size of its input {index} is not fixed", "unknown-shape")
        return size

    def typed(self, index: int, dtype: ir.DataType = FLOAT) -> ir.Value | None:
        """An input in a float type. A stored one is converted here, and not on every run."""
        value = self.optional(index)
        if value is None or self.fact(index).dtype == dtype:
            return value
        if (tensor := constant_tensor(value)) is None:
            return self.patch.cast(value, dtype)
        with np.errstate(over="ignore"):
            return self.patch.constant("values", tensor.numpy().astype(dtype.numpy()))

    def wide(self, index: int) -> ir.Value:
        """A required input in float32."""
        return self.typed(index) or self.input(index)

    def narrow(self, result: ir.Value) -> ir.Value:
        """A float32 result in the node's own type."""
        return self.patch.retype(result, FLOAT, self.dtype)


def replace_layers(
    editor: Editor, written: Sequence[tuple[Layer, Results | None]], operators: Container[tuple[str, str]]
) -> bool:
    """Puts each layer's results in the place of its node, whose name goes to the last new one of `operators`.

    Without results, what was written for it goes again.
    """
    for layer, results in written:
        fused = [node for node in layer.patch.nodes if (node.domain, node.op_type) in operators]
        if results is not None and fused:
            layer.patch.inherit(fused[-1])
        for index, (old, new) in enumerate(zip(layer.node.outputs, results or (), strict=False)):
            if new is not None and layer.is_read(index):
                layer.patch.replace(
                    old, new if new.producer() in layer.patch.nodes else layer.patch.op("Identity", new)
                )
    replaced = [layer.node for layer, results in written if results is not None]
    remove_dead(
        [*replaced, *(node for layer, _ in written for node in layer.patch.nodes)], editor.constants()
    )
    return bool(replaced)
