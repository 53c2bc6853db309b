"""Makes a graph return values from its inside, and take others in their place."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx
from onnx import TensorProto, helper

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
            inner, own = graph, f"{name}.own"
            for output, branch in scope:
                node = next(node for node in inner.node if node.op_type == "If" and node.output[0] == output)
                inner = helper.get_node_attr_value(node, branch)
            index = next(index for index, node in enumerate(inner.node) if value in node.output)
            outputs = inner.node[index].output
            outputs[list(outputs).index(value)] = own
            inner.node.insert(index + 1, helper.make_node("Cast", [replacement(name)], [value], to=dtype))
            graph.input.append(helper.make_tensor_value_info(replacement(name), TensorProto.FLOAT, None))
            places[name] = scope, own
        _expose(graph, places)


def replacement(name: str) -> str:
    return f"{name}.given"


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
